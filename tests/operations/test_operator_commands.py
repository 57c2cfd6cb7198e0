"""`status`, `jobs`, `dlq`, `queue` and `state`."""

import json
import os
import subprocess
import uuid
from decimal import Decimal

import click
import pytest
from operating import HOSTILE, Cli, add_history

from iii_pgqueue import Reject, Snooze, current_job
from iii_pgqueue.db.call import os_user
from support import III_PG, eventually


def reasons(cli, receipt):
    return " ".join(cli.json("jobs", "show", receipt)["reasons"])


def test_status_counts_each_state_and_names_what_is_stuck(cli, iii, db, kill, gate):
    kill("boom", "bang")
    db.declare(default={"backoff_ms": 3_600_000})
    retrying = iii.enqueue("fail", {"error": "later"})
    running = iii.enqueue("block", {})
    iii.enqueue("block", {}, delay=3600)
    iii.enqueue_many("missing", range(3), queue="default")
    iii.enqueue("block", {}, queue="mail")
    iii.start(["default"])
    db.until(retrying, "retrying")
    db.until(running, "running")

    counts = "select queue, scheduled, queued, running, retrying, dead from iii.queue_stats"
    assert db.rows(f"{counts} order by 1") == [("default", 1, 3, 1, 1, 2), ("mail", 0, 1, 0, 0, 0)]
    report = cli.json("status")
    assert report["queues"][0]["unhandled"] == [{"function_id": "missing", "jobs": 3}]
    assert report["queues"][0]["oldest_queued_age"] > 0
    assert [(each["alive"], each["running"]) for each in report["workers"]] == [(True, 1)]
    text = cli("status")
    assert text.splitlines()[1].split()[:8] == ["default", "1", "3", "1", "1", "0", "2", "1"]
    assert 'none of its workers has: "missing" (3 jobs)' in text
    assert 'Queue "mail" has no worker to run "block" (1 job)' in text


def test_pause_and_resume_are_obeyed_and_audited(cli, iii, db):
    receipt = iii.function("f")(lambda _: 1).enqueue({})
    assert "is now paused" in cli("queue", "pause", "default")
    assert "already paused" in cli("queue", "pause", "default")
    iii.run(burst=True)
    assert 'The queue "default" is paused' in reasons(cli, receipt)
    assert "is resumed" in cli("queue", "resume", "default")
    iii.run(burst=True)

    assert db.status(receipt) == "completed"
    assert db.rows("select action, actor, role from iii.audit_log order by at") == [
        ("pause", os_user(), "postgres"),
        ("resume", os_user(), "postgres"),
    ]


def test_jobs_are_filtered(cli, iii, db, kill):
    db.declare(fifo={"type": "fifo", "message_group_field": "account"})
    child = iii.function("child")(lambda _: None)
    parent = iii.function("parent")(lambda _: child.enqueue({})).enqueue({})
    (dead,) = kill("50% off_", queue="mail")
    grouped = iii.enqueue("other", {"account": 7, "items": [1, 2]}, queue="fifo")
    later = iii.enqueue("other", {}, queue="default", delay=60)

    def found(*filters):
        return cli.ids("jobs", "list", *filters)

    assert len(found()) == 5
    assert found("-q", "mail") == found("--error", "0% off_") == found("--status", "dead") == [dead]
    assert found("--group", "7") == found("--payload", '{"items": [2]}') == [grouped]
    assert found("--function", "other", "--status", "scheduled") == [later]
    assert found("--function", "parent", "--status", "completed") == [parent]
    assert found("--parent", parent) == [iii.job(parent).result]
    assert found("--error", "5_%") == []


def test_paging_visits_each_job_once(cli, iii, kill):
    receipts = [*kill("a", "b"), *iii.enqueue_many("missing", range(5), queue="default")]
    iii.cancel(receipts[4])
    seen = cli.ids("jobs", "list", "--limit", "3")
    assert f"--before {seen[-1]}" in cli("jobs", "list", "--limit", "3")
    while page := cli.ids("jobs", "list", "--limit", "3", "--before", seen[-1]):
        seen += page
    assert seen == sorted(receipts, reverse=True)


def test_a_search_goes_on_through_a_long_history(cli, iii, db):
    oldest = iii.enqueue("rare", {}, queue="default")
    iii.cancel(oldest)
    add_history(db, 51_000)
    newest = iii.enqueue("rare", {}, queue="default")
    assert cli.ids("jobs", "list", "--function", "rare", "-q", "default") == [newest, oldest]


def test_show_tells_the_whole_story(cli, iii, db):
    db.declare(default={"max_retries": 1})

    @iii.function("charge")
    def charge(order):
        current_job().once("gateway", lambda: "ch_1")
        if current_job().attempt == 1:
            raise ValueError("card declined")
        return iii.enqueue("missing", {}, queue="default")

    parent = iii.function("checkout")(lambda _: charge.enqueue({"order": 7})).enqueue({})
    iii.run(burst=True)
    receipt = iii.job(parent).result
    assert "is dead" in cli("dlq", "show", receipt)
    cli("dlq", "redrive", receipt)
    iii.run(burst=True)

    text = cli("jobs", "show", receipt)
    for part in (
        *("is completed", '"order": 7', "Attempt 1: failed", "Attempt 2: completed", "ch_1"),
        *('raise ValueError("card declined")', f"redrive by {os_user()}"),
        *(parent, iii.job(receipt).result),
    ):
        assert part in text
    details = cli.json("jobs", "show", parent)
    assert (details["result"], details["children"][0]["id"]) == (receipt, receipt)


def test_show_says_why_a_job_waits(cli, iii, db, gate):
    db.declare(
        one={"concurrency": 1},
        slow={"rate_limit": "1/h"},
        fifo={"type": "fifo", "message_group_field": "g", "on_dead_letter": "hold"},
        nap={},
    )

    @iii.function("signal")
    def signal(payload):
        raise Snooze(3600, whole_queue=True) if payload == "nap" else Reject("no")

    running, crowded = iii.enqueue_many("block", [1, 2], queue="one")
    _, limited = iii.enqueue_many("block", [1, 2], queue="slow")
    head, behind = iii.enqueue_many("block", [{"g": 1}] * 2, queue="fifo")
    dead, held = iii.enqueue_many("signal", [{"g": 2}] * 2, queue="fifo")
    snoozed = iii.enqueue("signal", "nap", queue="nap")
    missing = iii.enqueue("missing", {}, queue="default")
    assert 'No worker serves the queue "one"' in reasons(cli, running)
    iii.start()
    eventually(lambda: db.count("iii.job_status where status = 'running'") == 3)
    db.until(dead, "dead")
    db.until(snoozed, "scheduled")

    for receipt, reason in {
        running: "It runs on worker",
        crowded: "at its concurrency of 1",
        limited: "at its rate limit of 1/h",
        behind: f"behind job {head}",
        dead: 'holds up group "2"',
        held: f"held by dead job {dead}",
        snoozed: "snoozed the queue",
        missing: 'has the function "missing"',
    }.items():
        eventually(lambda receipt=receipt, reason=reason: reason in reasons(cli, receipt), 10)


def test_cancel_says_why_it_could_not(cli, iii, db, kill, gate):
    (dead,) = kill("boom")
    waiting = iii.enqueue("block", {}, delay=60)
    running = iii.enqueue("block", {})
    iii.start()
    db.until(running, "running")

    text = cli("jobs", "cancel", waiting, running, dead, status=1)
    assert f"Cancelled {waiting}" in text
    assert "add --running" in text
    assert "dlq discard" in text
    cli("jobs", "cancel", running, "--running")
    gate.set()
    db.until(running, "cancelled")


def test_dead_letters_are_grouped_by_their_error(cli, kill):
    kill("no order 1", "no order 22", f"no user {uuid.uuid4()}", "HTTP 500", "HTTP 404")
    groups = {group["cause"]: group["jobs"] for group in cli.json("dlq", "errors")}
    causes = {"no order #": 2, "no user #": 1, "HTTP 500": 1, "HTTP 404": 1}
    assert groups == {f"RuntimeError: {cause}": count for cause, count in causes.items()}
    assert cli("dlq", "errors").splitlines()[1].split()[:3] == ["2", "default", "fail"]


def test_redrive_takes_only_what_matches(cli, db, kill):
    first, second, third = kill("timeout", "refused", "other")
    (mail,) = kill("timeout", queue="mail")
    assert "Redrove 0 jobs" in cli("dlq", "redrive", "--function", "another")
    assert "Redrove 1 job." in cli("dlq", "redrive", "-q", "default", "--error", "timeout")
    assert set(cli.ids("dlq", "list")) == {second, third, mail}
    assert "1 of the 2 receipts matched no" in cli("dlq", "redrive", first, second, status=1)
    assert "Redrove 2 jobs" in cli("dlq", "redrive", "--all")
    assert db.count("iii.job_status where status = 'queued'") == 4


def test_a_bulk_discard_asks_first(cli, db, kill):
    named, *_ = kill("a", "b", "c")
    kill("d", queue="mail")
    cli("dlq", "discard", named)
    for answer in ("n\n", ""):
        assert "pass --yes" in cli("dlq", "discard", "--all", input=answer, status=1)
    assert "Discard 2 dead letters" in cli("dlq", "discard", "-q", "default", input="y\n")
    assert db.count("iii.dead_letters") == 1
    cli("dlq", "discard", "--all", "--yes")
    assert db.count("iii.job_status where status = 'cancelled'") == 4


def test_state_is_read_and_paged(cli, iii):
    for key in "abc":
        iii.state.set("letters", key, {"is": [key, {}], "text": '", [{'})
    iii.state.set("empty", "null", None)
    assert json.loads(cli("state", "get", "letters", "b")) == iii.state.get("letters", "b")
    assert cli("state", "get", "empty", "null") == "null\n"
    assert cli.json("state", "get", "letters", "a")["value"]["is"] == ["a", {}]
    assert cli.json("state", "list") == ["empty", "letters"]
    assert "--after b" in cli("state", "list", "letters", "--limit", "2")
    assert [row["key"] for row in cli.json("state", "list", "letters", "--after", "b")] == ["c"]


def test_users_text_stays_text(cli, iii, db, kill):
    db.declare(**{"[red]q[/]": {"max_retries": 1}})
    (dead,) = kill(HOSTILE, queue="[red]q[/]")
    iii.enqueue(HOSTILE, {}, queue="default")
    iii.state.set(HOSTILE, HOSTILE, HOSTILE)
    for arguments in (
        *(["status"], ["jobs", "list"], ["jobs", "show", dead], ["dlq", "list"], ["dlq", "errors"]),
        *(["state", "list"], ["state", "list", HOSTILE], ["state", "get", HOSTILE, HOSTILE]),
    ):
        for text in cli(*arguments), cli(*arguments, "--json"):
            assert "[bold red]x[/]" in text
            assert not any(code in text for code in ("\x1b[2J", "\x9b", "\u202e"))
    assert cli.json("jobs", "show", dead)["payload"] == {"error": HOSTILE}


def test_a_number_that_python_will_not_parse_breaks_no_listing(cli, db):
    receipt = str(db.value("""select iii.enqueue('default', 'f', '{"n": 1e5000}')"""))
    assert '{"n": 1000' in cli("jobs", "list")
    assert "0" * 5000 in cli("jobs", "show", receipt)
    (job,) = json.loads(cli("jobs", "list", "--json"), parse_int=Decimal)
    assert job["payload"] == {"n": Decimal("1e5000")}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["queue", "pause", "nope"], 1, 'queue "nope" is not declared'),
        (["jobs", "list", "-q", "nope"], 1, 'queue "nope" is not declared'),
        (["jobs", "show", "17"], 2, "is not a receipt"),
        (["jobs", "show", str(uuid.UUID(int=1))], 1, "there is no job"),
        (["jobs", "list", "--payload", "{order"], 2, "must be JSON"),
        (["jobs", "list", "--group", "\udcff"], 1, "not text"),
        (["dlq", "discard"], 2, "or else --all"),
        (["dlq", "discard", "--yes", "--error", ""], 2, "must have 1 to"),
        (["dlq", "redrive", "--all", "-q", "default"], 2, "or else --all"),
        (["state", "get", "a", "b"], 1, 'scope "a" has no key "b"'),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, status, message):
    assert message in cli(*arguments, status=status)


def test_an_unmigrated_database_is_named(empty_database_url):
    assert "iii-pg migrate" in Cli(empty_database_url)("status", status=1)


def test_a_table_fits_the_terminal_and_keeps_its_receipts_whole(project, iii):
    receipt = iii.enqueue("f", {"text": "long " * 100}, queue="default")
    terminal, output = os.openpty()
    environment = project.env | {"COLUMNS": "110", "TERM": "xterm"}
    subprocess.run([*III_PG, "jobs", "list"], stdout=output, env=environment, check=True)
    _, row = click.unstyle(os.read(terminal, 4096).decode()).splitlines()
    os.close(output)
    os.close(terminal)
    assert (row[:36], row[-1], len(row)) == (receipt, "…", 110)
