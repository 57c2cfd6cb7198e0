"""A workflow as operators see it, in `jobs show` and the dashboard, and their signals to it."""

from contextlib import suppress

import pytest
from operating import HOSTILE, forms, links, press, words

from iii_pgqueue import JobFailed, Reject, Snooze, current_job
from support import eventually


@pytest.fixture
def row(iii, db):
    db.declare(rows={})

    @iii.function("row", queue="rows")
    def row(n):
        if n == 2:
            raise Reject("not a date")

    return row


def test_a_suspended_job_says_what_it_waits_for(cli, web, iii, db, row):
    @iii.function("import")
    def run_import(_):
        job = current_job()
        job.once(HOSTILE, lambda: HOSTILE)
        job.gather("rows", map(row.bind, range(5)), return_exceptions=True)
        job.call("tell", row.bind(0))
        job.wait_for("approval", timeout=3600)
        job.sleep("cool off", 3600)

    receipt = run_import.enqueue({})

    def told(queue):
        iii.run([queue], burst=True)
        iii.run(["default"], burst=True)
        (reason, *_) = cli.json("jobs", "show", receipt)["reasons"]
        return reason

    assert 'for the children of step "rows": 0 of 5 completed.' in told("default")
    assert cli.json("jobs", "show", receipt)["child_counts"] == {"queued": 5}
    assert "5 queued" in words(web.get(f"/jobs/{receipt}"))
    assert cli.json("status")["queues"][0]["suspended"] == 1
    assert "Suspended1" in words(web.get("/"))
    assert receipt in web.get("/jobs?status=suspended").text

    assert 'its child in step "tell"' in told("rows")
    assert 'for the signal "approval". It times out in 60 min' in told("rows")
    text, page = cli("jobs", "show", receipt), web.get(f"/jobs/{receipt}")
    for said in text, words(page):
        assert "It has waited" in said
        assert "4 of 5 completed, 1 dead" in said
        assert "children: 5 of 6 completed, 1 dead" in said
        assert "\x1b[2J" not in said
    assert "<img src=x" not in page.text
    assert f"/jobs/{cli.json('jobs', 'show', receipt)['steps'][2]['child']}" in links(page.text)

    assert 'is waiting for "approval"' in cli("jobs", "signal", receipt, "aproval")
    assert "is waiting" not in cli("jobs", "signal", receipt, "approval", "-", input='{"ok": true}')
    assert '"approval" has come' in cli("jobs", "show", receipt)
    assert 'in step "cool off", and wakes in 60 min' in told("default")
    assert cli.json("jobs", "show", receipt)["steps"][3]["value"] == {"ok": True}
    assert "abandoned" in words(press(web, f"/jobs/{receipt}", "Cancel…"))
    assert "takes no signal" in cli("jobs", "signal", receipt, "approval", status=1)
    assert "is not JSON" in cli("jobs", "signal", receipt, "approval", "{", status=1)


def test_a_signal_from_the_dashboard_answers_one_wait_only(web, iii, db):
    approve = iii.function("approve")(lambda _: [current_job().wait_for("ok") for _ in range(2)])
    receipt = approve.enqueue({})
    iii.run(burst=True)

    def button():
        action, form = forms(web.get(f"/jobs/{receipt}").text)["Send signal"]
        return lambda data: words(
            web.post(action, data=form | {"data": data}, follow_redirects=True)
        )

    first = button()
    assert "is not JSON" in first("yes")
    assert first('{"by": "ann"}').startswith("The signal is sent.")
    assert first("1").startswith("Not sent: the job already has that signal.")
    iii.run(burst=True)
    assert first("1").startswith("Not sent: the job had stopped waiting")
    button()(" ")
    iii.run(burst=True)
    assert iii.job(receipt).result == [{"by": "ann"}, None]
    log = db.rows("select job_id::text, detail from iii.audit_log where action = 'signal'")
    assert log == [(receipt, {"signal": "ok"})] * 2


def test_a_child_whose_failure_is_final_is_not_said_to_be_redriven(web, iii, db, row):
    @iii.function("saga")
    def saga(_):
        with suppress(JobFailed):
            current_job().call("ship", row.bind(2))
        current_job().once("refund", lambda: None)

    saga.enqueue({})
    iii.run(burst=True)
    page = web.get(f"/jobs/{db.value('select id from iii.dead_letters')}")
    assert ("but not redriven" in words(page), forms(page.text)) == (True, {})
    assert words(press(web, "/dead", "Redrive")).startswith("Nothing was redriven: a job can't be")


def test_free_reruns_are_listed_with_their_cause(cli, web, iii, db):
    runs = iter([True, True, False])

    @iii.function("patient")
    def patient(_):
        if next(runs):
            raise Snooze(0)

    receipt = patient.enqueue({})
    iii.start()
    eventually(lambda: db.status(receipt) == "completed")
    assert [each["cause"] for each in cli.json("jobs", "show", receipt)["reruns"]] == [
        "snoozed"
    ] * 2
    for said in cli("jobs", "show", receipt), words(web.get(f"/jobs/{receipt}")):
        assert said.partition("Runs that spent no attempt")[2].count("snoozed") >= 2
