"""What each page of the dashboard says, and what its buttons do."""

import json
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from operating import add_history, forms, links, press, words

from iii_pgqueue import current_job
from iii_pgqueue.dashboard import pages
from support import eventually


def link(response, start):
    return min((each for each in links(response.text) if each.startswith(start)), key=len)


def test_the_overview_begins_with_the_failing_queue_and_its_error(web, db, kill):
    kill("the gateway is down", "the gateway is down", queue="mail")
    kill("one bad order")
    add_history(db, 30)
    said = words(web.get("/"))
    assert said.startswith("Queues mail is failing: all of its last 2 jobs failed")
    assert said.index("RuntimeError: the gateway is down") < said.index("Scheduled")
    assert "default is failing" not in said
    assert "1 of 20 failed: RuntimeError: one bad order" in said
    assert said.index("mail failing") < said.index("default 1 of 20")
    assert "the gateway is down" in words(web.get("/queue?queue=mail"))


def test_support_finds_a_job_by_a_scrap(web, iii):
    order = "7d444840-9dc0-11d1-b245-5ffdce74fad2"
    wanted = iii.enqueue("billing::charge", {"order": {"id": 48213, "ref": order}}, queue="default")
    other = iii.enqueue("mail", {"order": 1}, queue="default")
    for address in (
        *("?q=48213", "?q=charg", f"?q=…{wanted[-12:]}", f"?q={order}", "?function=Charge"),
        *('?q={"order": {"id": 48213}}', f"?id={wanted[-12:]}", f"/{wanted[-12:]}"),
    ):
        page = web.get(f"/jobs{address}", follow_redirects=True).text
        assert (wanted in page, other in page) == (True, False), address
    assert web.get(f"/jobs?q={wanted}").location == f"/jobs/{wanted}"


def test_a_search_says_how_far_back_it_has_looked(web, iii, monkeypatch):
    monkeypatch.setattr(pages, "_SEARCH_SECONDS", 0)
    receipts = iii.enqueue_many("f", [{"order": n} for n in range(1500)], queue="default")
    first = web.get("/jobs?q=7")
    assert "No match yet. Looked at the jobs enqueued since 20" in words(first)
    second = web.get(link(first, "/jobs?q=7&before="))
    assert receipts[7] in second.text
    assert "Looked at every job" in words(second)


def test_a_bad_filter_keeps_the_form(web):
    page = web.get("/dead?queue=mial&error=timeout")
    assert page.status_code == 400
    assert "is not declared" in words(page)
    assert 'value="timeout"' in page.text
    assert '<option value="mial" selected>' in page.text
    assert "Discard" not in page.text


def test_an_action_keeps_its_filter_and_is_told_once(web, db, kill):
    kill("timeout 1", "timeout 2", "refused: timeout", "other", tenant="acme")
    kill("timeout 3", tenant="globex")
    action, data = forms(web.get("/dead?q=acme&error=timeout").text)["Redrive"]
    done = web.post(action, data=data, follow_redirects=True)
    assert words(done).startswith("Redrove 1 job.")
    assert (done.request.args["q"], done.request.args["error"]) == ("acme", "timeout")

    kill()  # it dies again, and a second press must not take it again
    again = web.post(action, data=data, follow_redirects=True)
    assert 'flash undone" role="status">Nothing was left to redrive' in again.text

    question = link(again, "/dead/discard?")
    assert "Discard 3 dead letters?" in words(web.get(question))
    done = press(web, question, "Discard")
    assert words(done).startswith("Discarded 3 jobs.")
    assert "No dead letter matches" in words(done)
    assert db.count("iii.dead_letters") == 2


@pytest.mark.parametrize(
    "slip", ["queu=mail", "queue=", "error=+", "q=+", "queue=mail&queue=default", "payload={}"]
)
def test_a_mistyped_filter_widens_no_action(slip, web, db, kill):
    kill("a b")
    _, data = forms(web.get("/").text)["Pause"]
    db.rows("""select iii.enqueue('default', 'f', '{"user": 7}')""")
    for action in ("discard?", "redrive?", "cancel-matching?", 'erase?payload={"user":7}&'):
        assert web.post(f"/{action}enqueued_until=2999-01-01&{slip}", data=data).status_code == 400
    for question in ("dead/discard", "dead/redrive", "jobs/cancel"):
        assert web.get(f"/{question}?{slip}").status_code == 400
    assert db.column("select status from iii.job_status order by 1") == ["dead", "queued"]


def test_a_bulk_cancel_takes_what_it_asked_about(web, iii, db):
    iii.enqueue_many("mail", [{"campaign": 12}] * 3 + [{"campaign": 13}], queue="default")
    question = web.get(link(web.get('/jobs?q={"campaign": 12}'), "/jobs/cancel"))
    assert words(question).startswith("Cancel 3 jobs?")
    iii.enqueue("mail", {"campaign": 12}, queue="default")
    action, data = forms(question.text)["Cancel them"]
    done = web.post(action, data=data, follow_redirects=True)
    assert words(done).startswith("Cancelled 3 jobs.")
    assert done.request.args["q"] == '{"campaign": 12}'
    assert words(web.post(action, data=data, follow_redirects=True)).startswith("Nothing was left")
    assert web.post("/cancel-matching", data=data).status_code == 400
    assert db.count("iii.job_status where status = 'queued'") == 2
    assert "3 jobs" in words(web.get("/audit?action=cancel"))


def test_erasing_asks_first_and_leaves_no_page_with_the_value(web, db, kill):
    first, _ = kill("zoe@example.com bounced", "zoe@example.com is full", user=7)
    (other,) = kill("kept", user=8)
    assert "say which jobs" in words(web.get("/jobs/erase?queue=mail&payload=")).lower()
    assert "can't be erased by text" in words(web.get("/jobs/erase?q=7&group=g"))
    question = '/jobs/erase?payload={"user": 7}&metadata=&group=&queue='
    assert "Erase 2 jobs?" in words(web.get(question))
    assert words(press(web, question, "Erase")).startswith("Erased 2 jobs.")
    for page in ("/", "/jobs", "/dead", "/audit", f"/jobs/{first}"):
        assert "zoe@" not in web.get(page).text
    assert "Its values and errors were erased" in words(web.get(f"/jobs/{first}"))
    assert "jobs 2" in words(web.get("/audit?action=erase"))

    done = press(web, link(web.get(f"/jobs/{other}"), "/jobs/erase"), "Erase")
    assert (done.request.path, "kept" in done.text) == (f"/jobs/{other}", False)


def test_only_an_empty_queue_is_deleted(web, iii, db):
    db.declare(old={})
    action, data = forms(web.get("/queue?queue=old").text)["Delete…"]
    receipt = iii.enqueue("f", {}, queue="old")
    assert "Delete…" not in forms(web.get("/queue?queue=old").text)
    assert "it has unfinished jobs" in words(web.post(action, data=data))
    iii.cancel(receipt)
    assert words(press(web, "/queue?queue=old", "Delete…")).startswith("The queue is deleted.")
    assert db.column("select name from iii.queues") == ["default"]


def test_a_cancel_that_comes_too_late_says_so(web, iii, db, gate):
    quick = iii.function("quick")(lambda _: None).enqueue({})
    slow = iii.enqueue("block", {})
    buttons = {each: forms(web.get(f"/jobs/{each}").text)["Cancel…"] for each in (quick, slow)}
    iii.start()
    db.until(quick, "completed")
    db.until(slow, "running")

    def said(action, data):
        return words(web.post(action, data=data, follow_redirects=True))

    assert said(*buttons[quick]).startswith("Too late to cancel: the job had completed.")
    assert said(*buttons[slow]).startswith("Not cancelled: the job had started.")
    stop = forms(web.get(f"/jobs/{slow}").text)["Cancel…"]
    assert said(*stop).startswith("The job's handler is told to stop.")
    assert "already" in said(*stop)[:60]
    pause = forms(web.get("/").text)["Pause"]
    assert said(*pause).startswith("The queue is paused.")
    assert said(*pause).startswith("The queue was already paused.")


def test_a_huge_value_is_cut_and_can_be_opened_whole(web, iii):
    payload = {"rows": ["x" * 100] * 3000, "last": "the end"}
    receipt = iii.enqueue("f", payload, queue="default")
    page = web.get(f"/jobs/{receipt}")
    assert "its first 100,000 characters; open all of it" in words(page)
    assert json.loads(web.get(f"/jobs/{receipt}/payload").text) == payload
    assert web.get(f"/jobs/{receipt}/result").status_code == 404


def test_workers_say_what_they_are_doing(web, project, db):
    project.write('@iii.function("wait")\ndef wait(_): pause_until("go")')
    receipt = str(db.value("select iii.enqueue('default', 'wait', '{}')"))
    worker = project.worker()
    db.until(receipt, "running")
    page = web.get("/workers")
    assert f"/jobs/{receipt}" in links(page.text)
    assert all(part in words(page) for part in ("busy", "1 running", "1 function"))

    worker.terminate()
    eventually(lambda: "draining" in words(web.get("/workers")))
    project.close()
    db.rows("update iii._heartbeats set seen_at = now() - interval '1 minute'")
    said = words(web.get("/workers"))
    assert "0 alive, running 0 jobs" in said
    assert "not known to run the 1 job that it had" in said


def test_a_queue_shows_its_largest_and_its_limited_groups(web, iii, db, gate, monkeypatch):
    db.declare(imports={"message_group_field": "tenant", "group_concurrency": 1})
    iii.enqueue_many("block", [{"tenant": "acme"}] * 4 + [{"tenant": "tiny"}, {}], queue="imports")
    iii.start()
    eventually(lambda: db.count("iii.job_status where status = 'running'") == 3)
    page = web.get("/queue?queue=imports")
    largest = words(page).partition("Largest groups 3 of 3")[2]
    assert re.search(r"acme 4 1 3 [\d.]+ m?s its concurrency", largest)
    assert largest.count("its concurrency") == 1
    assert "jobs with no group 1 1 0" in largest
    assert words(web.get(link(page, "/jobs?queue=imports&group=acme"))).count('"acme"') == 4

    idle = [{"tenant": f"idle {n}"} for n in range(10) for _ in range(5)]
    iii.enqueue_many("block", idle, queue="imports", delay=3600)
    limited, _, largest = words(web.get("/queue?queue=imports")).partition(
        "Largest groups 10 of 13"
    )
    assert ("holds back 1 of 1" in limited, "acme" in limited, "acme" in largest) == (
        True,
        True,
        False,
    )

    monkeypatch.setattr(pages, "_INLINE_GROUPS_UP_TO", 5)
    page = web.get("/queue?queue=imports")
    assert "acme" not in words(page)
    assert "acme 4 1 3" in words(web.get(link(page, "/groups")))


def test_a_job_that_waits_for_a_lock_names_its_holder(web, iii, db):
    db.rows("create table accounts as select 1 as id")

    @iii.function("debit")
    def debit(_):
        current_job().connection.execute("update accounts set id = 2")

    with db.connect(application_name="month-end") as holder:
        holder.execute("update accounts set id = 3")
        receipt = debit.enqueue({})
        iii.start()
        for page in (f"/jobs/{receipt}", "/workers", "/"):
            eventually(lambda page=page: "month-end" in words(web.get(page)))


def test_schedules_are_shown_in_their_zone_and_operated(web, iii, db):
    report = iii.function("report")(lambda _: None)
    iii.register_trigger(
        {"type": "cron", "function_id": "report", "config": {"expression": "0 0 9 * * 1"}}
    )
    iii.schedules.put("tokyo", "30 9 * * *", report.bind({}), timezone="Asia/Tokyo")
    iii.start()
    eventually(lambda: db.count("iii.schedules") == 2)
    assert "09:00:00 UTC" in words(web.get("/schedules"))

    page = "/schedules?prefix=tok"
    tick = db.value("select next_tick from iii.schedules where name = 'tokyo'")
    assert tick > datetime.now(ZoneInfo("UTC"))
    assert f"{tick.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d} 09:30:00 JST" in words(
        web.get(page)
    )
    iii.schedules.put("tokyo", "45 9 * * *", report.bind({}), timezone="Asia/Tokyo")
    assert "Asia/Tokyo never" in words(web.get(page))

    ran = press(web, page, "Run now")
    db.until(link(ran, "/jobs/").removeprefix("/jobs/"), "completed")
    assert words(press(web, page, "Pause")).startswith("The schedule is paused.")
    assert db.column("select name from iii.schedules where paused") == ["tokyo"]
    assert "JST" in words(press(web, page, "Resume"))
    assert "tokyo" in words(web.get("/audit?action=pause_schedule"))


def test_a_subscriber_is_listed_and_unsubscribed(web, iii):
    iii.subscribe("order.paid", iii.function("receipt")(lambda _: None))
    iii.run(burst=True)
    assert "order.paid1 subscriber receipt in default No live worker" in words(web.get("/topics"))
    assert "unsubscribed" in words(press(web, "/topics", "Unsubscribe…"))
    assert iii.publish("order.paid", {}) == []
    press(web, "/topics", "Resubscribe")
    assert len(iii.publish("order.paid", {})) == 1


def test_the_audit_log_has_one_entry_for_a_bulk_redrive(web, db, kill):
    receipts = kill(*["boom"] * 30)
    press(web, "/dead/redrive", "Redrive")
    press(web, "/", "Pause")
    page = web.get("/audit?action=redrive")
    assert page.text.count('class="badge') == 1
    assert "30 jobs" in words(page)
    assert "redrive by" in words(web.get(f"/jobs/{receipts[17]}"))
    assert "No action matches" in words(web.get("/audit?actor=nobody"))


def test_a_locked_table_is_named_and_leaves_nothing_stale(web, iii, db):
    refresh = {"III-Refresh": "1"}
    with db.connect() as migration:
        migration.execute("lock iii._jobs")
        page = web.get("/", headers=refresh)
        assert (page.status_code, "has locked the queue's tables" in words(page)) == (503, True)
        assert db.count("pg_locks where not granted and relation = 'iii._jobs'::regclass") == 0
    iii.enqueue("f", {}, queue="default")
    assert "Queued1" in words(web.get("/", headers=refresh))
