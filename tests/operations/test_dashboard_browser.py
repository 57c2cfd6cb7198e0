"""The dashboard in headless Chromium."""

import os
import shutil

import pytest
from operating import serve_dashboard
from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By

from iii_pgqueue import Reject, current_job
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


@pytest.fixture
def root(browser, project):
    browser.get_log("browser")
    yield f"http://127.0.0.1:{serve_dashboard(project)}/"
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
    eventually(lambda: text(browser, ".notice.done") == "Redrove 1 job.")
    assert text(browser, "h1 .badge") == "queued"
    iii.run(burst=True)
    eventually(lambda: text(browser, "h1 .badge") == "completed", 60)  # with no reload
    assert db.outcomes(receipt) == ["rejected", "completed"]
    assert browser.get_log("browser") == []


def test_no_page_is_wider_than_the_screen(browser, root, iii, db, kill):
    long = "w" * 200
    db.declare(**{long: {"max_retries": 1}})
    (dead,) = kill(long, queue=long)
    iii.enqueue(long, {}, queue=long)
    iii.schedule(long, "@daily", "fail")
    iii.start()
    eventually(lambda: db.count("iii._schedules"))

    pages = ["", f"queue?queue={long}", "jobs", f"jobs/{dead}", "dead", "workers", "schedules"]
    for width in (360, 920):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        for page in [*pages, "audit", f"dead/discard?queue={long}"]:
            browser.get(root + page)
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width, (
                page
            )
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
