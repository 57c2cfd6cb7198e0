"""The dashboard over HTTP, by itself."""

import re
import time
from base64 import b64encode

import pytest
from operating import HOSTILE, fetch, forms, links, press, serve_dashboard, visitor

from iii_pgqueue.db.call import os_user
from iii_pgqueue.operations.cache import Cache
from support import eventually


def test_every_link_leads_to_a_page_where_users_text_is_text(web, iii, db, kill):
    queue = "<img src=x>/?&#%"
    db.declare(**{queue: {"type": "fifo", "max_retries": 1, "on_dead_letter": "hold"}})
    kill(HOSTILE, "held", queue=queue)
    db.declare(**{queue: {"type": "fifo", "on_dead_letter": "hold", "priority_field": "<img>"}})
    db.rows("""select iii.enqueue('default', %s, '{"n": 1e5000}')""", HOSTILE)
    iii.schedule(HOSTILE, "@daily", "fail")
    iii.subscribe(HOSTILE, "fail")
    iii.start()
    eventually(lambda: "Next tick" in web.get("/schedules").text)

    pages, unseen = {}, {"/"}
    while unseen:
        response = web.get(path := unseen.pop())
        assert response.status_code == 200, path
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        if response.is_json:  # a value by itself, which a browser may not take for HTML
            assert response.headers["X-Content-Type-Options"] == "nosniff"
            pages[path] = ""
            continue
        assert not re.search("<img src=x|<img>|\x1b|\u202e", response.text), path
        pages[path] = response.text
        unseen |= links(response.text) - set(pages)
    assert all(path.startswith("/") for path in pages)
    for path in ("/", "/jobs", "/dead", "/schedules", "/topics"):
        assert "&lt;img src=x onerror=alert(1)&gt;" in pages[path]
    assert any("0" * 5000 in page for page in pages.values())


def test_buttons_act_and_are_audited(web, iii, db, kill):
    first, second, other = kill("no order 1", "no order 2", "other")
    assert "is paused" in press(web, "/queue?queue=mail", "Pause").text
    assert "is resumed" in press(web, "/", "Resume").text
    assert "Redrove 2 jobs" in press(web, "/dead?error=order", "Redrive").text
    assert "Cancelled 1 job" in press(web, f"/jobs/{first}", "Cancel…").text

    assert [db.status(each) for each in (first, second, other)] == ["cancelled", "queued", "dead"]
    actions = db.column(
        "select action from iii.audit_log where actor = %s and action <> 'configure' order by at",
        os_user(),
    )
    assert actions == ["pause", "resume", "redrive", "redrive", "cancel"]


def test_a_discard_spares_what_died_after_the_question(web, db, kill):
    kill("a", "b")
    question = web.get("/dead/discard").text
    assert "Discard 2 dead letters?" in question
    (later,) = kill("c")
    action, data = forms(question)["Discard"]
    assert "Discarded 2 jobs" in web.post(action, data=data, follow_redirects=True).text
    assert db.column("select id::text from iii.dead_letters") == [later]
    assert web.post("/discard", data=data).status_code == 400


def test_an_action_must_come_from_the_dashboard(web, db):
    action, data = forms(web.get("/").text)["Pause"]
    refused = [
        web.post(action),
        web.post(action, data={"csrf": "é" * 32}),
        web.post(action, data=data, headers={"Sec-Fetch-Site": "same-site"}),
        web.post(action, data=data, headers={"Origin": "http://localhost:8000"}),
        visitor(db.url).post(action, data=data),
    ]
    assert [response.status_code for response in refused] == [403] * 5
    assert "Nothing was done" in web.get(action, follow_redirects=True).text
    assert not db.value("select paused from iii.queues")
    assert web.post(action, data=data, headers={"Origin": "http://localhost"}).status_code == 303


def test_a_read_only_dashboard_takes_no_action(db):
    web = visitor(db.url, read_only=True)
    assert forms(web.get("/").text) == {}
    response = web.post("/pause?queue=default", data={"csrf": web.get_cookie("iii_csrf").value})
    assert (response.status_code, db.value("select paused from iii.queues")) == (403, False)


def test_a_login_is_the_actor(db):
    web = visitor(db.url, "ops:pass:wörd")
    assert web.get("/").status_code == web.get("/", auth=("ops", "wrong")).status_code == 401
    press(web, "/", "Pause", auth=("ops", "pass:wörd"))
    assert db.value("select actor from iii.audit_log") == "ops"


def test_jobs_are_paged_and_found(web, iii):
    receipts = iii.enqueue_many("f", [{"n": n} for n in range(60)], queue="default")
    first = web.get("/jobs?queue=default&error=").text
    (older,) = (link for link in links(first) if "before=" in link)
    shown = [re.findall(r'title="([-\w]{36})"', page) for page in (first, web.get(older).text)]
    assert shown[0] + shown[1] == sorted(receipts, reverse=True)
    assert web.get(f"/jobs?id=+{receipts[3]}").location == f"/jobs/{receipts[3]}"
    assert receipts[3] in web.get('/jobs?payload={"n":3}').text


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/jobs/17", 400, "is not a receipt"),
        ("/jobs/00000000-0000-0000-0000-000000000000", 404, "There is no job"),
        ("/jobs?payload={", 400, "must be JSON"),
        ("/jobs?payload=NaN", 400, "NaN"),
        ("/jobs?status=lost", 400, "status must be one of"),
        ("/jobs?cause=%00", 400, "NUL"),
        ("/jobs?until=soon", 400, "must be a time"),
        ("/dead?queue=nope", 400, "is not declared"),
        ("/queue?queue=nope", 404, "There is no queue"),
        ("/audit?before=x", 400, "whole number"),
        ("/jobs?queu=mail", 400, "no filter &#34;queu"),
        ("/jobs?queue=default&queue=mail", 400, "given twice"),
        ('/jobs?q={"order":', 400, "must be JSON"),
        ("/pause?back=//example.com", 400, "a page of this dashboard"),
        ("/app.py", 404, "Not found"),
    ],
)
def test_a_bad_address_gets_one_message(web, path, status, message):
    response = web.get(path)
    assert response.status_code == status
    assert message in response.text


def test_a_lost_database_is_told_without_its_password(tmp_path):
    response = visitor(f"postgresql://me:hunter2@/db?host={tmp_path}").get("/")
    assert response.status_code == 503
    assert "reach the database" in response.text
    assert "hunter2" not in response.text


def test_those_who_poll_share_a_costly_reading():
    cache, readings = Cache(), iter(range(9))

    def costly():
        time.sleep(0.2)
        return next(readings)

    assert [cache.get("key", costly)[0] for _ in range(3)] == [0, 0, 0]
    assert cache.get("key", costly, fresh=True)[0] == cache.get("key", costly)[0] == 1


def test_the_command_answers_only_as_localhost(project):
    port = serve_dashboard(project)
    assert fetch(port, "/")[0] == fetch(port, "/", Host=f"localhost:{port}")[0] == 200
    assert fetch(port, "/", Host="localhost.example.com")[0] == 403


def test_the_command_needs_a_login_beyond_loopback(cli, project):
    assert "set III_DASHBOARD_AUTH" in cli("dashboard", "--host", "0.0.0.0", status=1)
    port = serve_dashboard(project, III_DASHBOARD_AUTH="ops:secret")
    login = "Basic " + b64encode(b"ops:secret").decode()
    assert fetch(port, "/")[0] == 401
    assert fetch(port, "/", Host="jobs.example.com", Authorization=login)[0] == 200
