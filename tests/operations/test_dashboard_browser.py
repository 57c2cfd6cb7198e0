"""The dashboard in headless Chromium."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from operating import visitor
from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from faults.proxy import Proxy
from iii_pgqueue import Reject, current_job
from iii_pgqueue.dashboard import pages
from support import eventually

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
# The browser is to reach the dashboard and nothing else.
FLAGS = (
    "--headless=new",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,900",
)


@pytest.fixture(scope="module")
def browser():
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    # With both paths given, Selenium downloads nothing.
    with Chrome(options, ChromeService(driver)) as browser:
        yield browser


@contextmanager
def served(application):
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}/"
    server.shutdown()


@pytest.fixture
def root(browser, database_url):
    browser.get_log("browser")
    with served(visitor(database_url).application) as root:
        yield root
        browser.get("about:blank")


def text(browser, selector):
    return (
        browser.execute_script("return document.querySelector(arguments[0])?.innerText", selector)
        or ""
    )


def click(browser, selector):
    """In one step, since a refresh may replace an element between finding and clicking it."""
    script = "const e = document.querySelector(arguments[0]); e?.click(); return e !== null"
    eventually(lambda: browser.execute_script(script, selector))


def test_an_operator_finds_a_dead_job_reads_its_error_and_redrives_it(browser, root, iii, db):
    @iii.function("charge")
    def charge(payload):
        if current_job().attempt == 1:
            raise Reject(f"declined {payload['note']}")

    receipt = charge.enqueue({"note": MARKUP})
    iii.run(burst=True)

    browser.get(root)
    browser.find_element(By.CSS_SELECTOR, "nav a[href='/dead']").click()
    eventually(lambda: text(browser, "a.error") == f"declined {MARKUP}")
    click(browser, "a.error")
    eventually(lambda: f"declined {MARKUP}" in text(browser, "#attempt-1 pre"))
    assert MARKUP in text(browser, "#payload")
    assert browser.find_elements(By.CSS_SELECTOR, "main img, main script") == []

    click(browser, "form[action^='/redrive'] button")
    eventually(lambda: text(browser, ".flash.done") == "Redrove 1 job.")
    assert text(browser, "h1 .badge") == "queued"
    iii.run(burst=True)
    eventually(lambda: text(browser, "h1 .badge") == "completed", 60)  # with no reload
    assert db.outcomes(receipt) == ["rejected", "completed"]
    assert browser.get_log("browser") == []


def test_a_double_click_acts_once_and_keeps_the_filter(browser, root, db, kill):
    kill("timeout 1", "timeout 2", "other")
    browser.get(root + "dead?error=timeout")
    # The lock keeps the first click unanswered at the second. The driver may wait for that answer.
    with ThreadPoolExecutor() as threads, db.connect() as slow:
        slow.execute("select from iii.dead_letters for update")
        threads.submit(
            browser.execute_script,
            """const button = document.querySelector("td.actions button");
               setTimeout(() => button.click());
               setTimeout(() => button.click(), 50);""",
        )
        eventually(lambda: db.count("pg_locks where not granted"))
        time.sleep(0.2)
    eventually(lambda: text(browser, ".flash.done") == "Redrove 2 jobs.")
    assert browser.current_url == root + "dead?error=timeout"
    browser.refresh()
    assert text(browser, ".flash") == ""


def test_a_search_goes_on_by_itself_to_the_oldest_job(browser, root, iii, monkeypatch):
    monkeypatch.setattr(pages, "_SEARCH_SECONDS", 0)
    receipts = iii.enqueue_many("f", [{"n": n % 2000} for n in range(4000)], queue="default")
    browser.get(root + "jobs?q=7")
    eventually(lambda: "Looked at every job" in text(browser, "#pager"))
    shown = [each.get_attribute("title") for each in browser.find_elements(By.CLASS_NAME, "id")]
    assert (shown, text(browser, "#nothing")) == ([receipts[2007], receipts[7]], "")


def test_a_hung_database_and_an_ended_session_are_told_and_end(browser, db, iii):
    session = ["open"]
    with closing(Proxy(db.url)) as network:
        dashboard = visitor(network.url).application

        def host(environ, start_response):
            return (dashboard if session else redirect("/login"))(environ, start_response)

        with served(host) as root:
            browser.get(root)
            network.silence()
            eventually(lambda: "The database is unavailable" in outage(browser))
            assert text(browser, "#pulse") == "not updating"
            assert browser.find_elements(By.CSS_SELECTOR, "#live.stale")

            browser.refresh()
            assert "reach the database" in text(browser, "#problem")
            network.heal()
            eventually(lambda: text(browser, "#pulse") == "live")

            session.clear()
            eventually(lambda: "Your session has ended" in outage(browser))
            assert "Log in again" in outage(browser)
            iii.enqueue("f", {}, queue="default")
            session.append("open")
            eventually(lambda: text(browser, ".totals .queued b") == "1")
            assert (outage(browser), text(browser, "#pulse")) == ("", "live")


def outage(browser):
    return text(browser, "#outage:not([hidden])")


def test_every_page_fits_a_desktop_and_a_phone(browser, root, iii, db, kill):
    long = "w" * 200
    db.declare(**{long: {"max_retries": 1, "message_group_field": "note"}})
    (dead,) = kill(long * 10, queue=long, note=long, rows=["x" * 70] * 1000)
    child = iii.function("child")(lambda _: None)
    parent = iii.function(long)(lambda _: len(child.enqueue_many(range(250)))).enqueue({})
    iii.enqueue("missing" + long, {"note": long}, queue=long)
    flow = iii.function("flow")(
        lambda _: [current_job().once(long, lambda: long * 50), current_job().wait_for(long + "?")]
    ).enqueue({})
    iii.schedule(long, "@daily", "fail")
    iii.subscribe(long, long)
    iii.start()
    eventually(lambda: db.count("iii.job_status where status = 'completed'") == 251)
    db.until(flow, "suspended")

    # Each page, and something that must be on its first screen.
    first_screens = {
        "": ".notice.failing .error",
        f"queue?queue={long}": ".notice.failing",
        f"jobs?queue={long}": "#found",
        f"jobs/{dead}": "pre.error",
        f"jobs/{parent}": "h1",
        f"jobs/{flow}": ".notice",
        f"groups?queue={long}": "#largest",
        "dead": "a.error",
        f"dead/discard?queue={long}": "button",
        f"jobs/cancel?queue={long}": "button",
        f"jobs/erase?id={dead}": "button",
        "workers": ".worker",
        "schedules": "table",
        "topics": ".topic",
        "audit": "table",
        "jobs?status=lost": ".mistake",
    }
    measure = """const { scrollWidth, scrollHeight } = document.documentElement;
        const { top } = document.querySelector(arguments[0]).getBoundingClientRect();
        return [scrollWidth, scrollHeight, top]"""
    for width in (360, 980):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        for page, selector in first_screens.items():
            browser.get(root + page)
            wide, high, top = browser.execute_script(measure, selector)
            assert (wide <= width, high < 5000, top < 800) == (True, True, True), (page, width)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_refresh_keeps_the_readers_place_and_a_half_typed_signal(browser, root, iii):
    approve = iii.function("approve")(lambda _: current_job().wait_for("approval"))
    receipt = approve.enqueue(list(range(500)))
    iii.run(burst=True)
    browser.get(root + f"jobs/{receipt}")
    browser.execute_script("payload.scrollTop = 900")
    field = browser.find_element(By.NAME, "data")
    field.send_keys('{"ok": \n')  # which is no JSON yet, so it is not sent
    iii.signal(receipt, "unrelated")
    eventually(lambda: "unrelated" in text(browser, "#live"))
    assert browser.execute_script("return payload.scrollTop") == 900

    field.send_keys("true}\n")
    eventually(lambda: text(browser, ".flash.done") == "The signal is sent.")
    iii.run(burst=True)
    assert iii.job(receipt).result == {"ok": True}
