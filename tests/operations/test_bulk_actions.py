"""Cancelling by a filter, and deleting a queue."""

import threading

from operating import add_history

from iii_pgqueue import current_job
from iii_pgqueue.db import bulk
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.sync_async import run
from iii_pgqueue.testing import drain
from support import eventually


def test_a_filter_cancels_whole_trees_as_one_action(iii, db, cli):
    db.declare(mail={})
    child = iii.function("child")(lambda _: None).using(delay=3600)
    parent = iii.function("parent", queue="mail")(lambda _: current_job().call("c", child.bind(0)))
    parent.enqueue_many([{"shop": 1}] * 3)
    kept = parent.enqueue({"shop": 2})
    drain(iii)
    said = cli("jobs", "cancel", "-q", "mail", "--payload", '{"shop": 1}', input="y")
    assert "Cancel 3 jobs?" in said
    assert "Cancelled 3 jobs." in said
    assert (db.count("iii.job_status where status = 'cancelled'"), db.status(kept)) == (
        6,
        "suspended",
    )
    (entry,) = Reports(Pool(db.url)).audit(5, action="cancel")["entries"]
    assert entry["jobs"] == 3
    assert "not declared" in cli("jobs", "cancel", "-q", "mial", "--yes", status=1)
    assert "Cancelled 2 jobs." in cli("jobs", "cancel", "--all", "--yes")


def test_a_job_enqueued_after_the_question_is_left(iii, db):
    pool = Pool(db.url)
    iii.enqueue("f", 1, queue="default")
    count, wanted = run(bulk.count_to_cancel(pool, {"function_id": "f"}, False))
    later = iii.enqueue("f", 2, queue="default")
    assert count == run(bulk.cancel(pool, wanted, False)) == 1
    assert db.status(later) == "queued"


def test_a_queue_is_deleted_only_when_nothing_needs_it(iii, db, cli, kill):
    send = iii.function("send", queue="mail")(lambda _: None)
    iii.subscribe("news", send)
    kill("boom", queue="mail")
    iii.schedules.put("daily", "0 0 1 1 *", send.bind(0))
    send.enqueue(0, delay=60)
    refusal = cli("queue", "delete", "mail", status=1)
    for obstacle in "unfinished jobs", "dead letters", "schedules", "subscriptions":
        assert f"{obstacle} (1)" in refusal
    cli("jobs", "cancel", "-q", "mail", "-y"), cli("dlq", "discard", "-q", "mail", "-y")
    cli("schedules", "delete", "daily"), cli("topics", "unsubscribe", "news", "send")
    with db.connect() as connection:
        send.enqueue(0, connection=connection)
        assert "open transaction" in cli("queue", "delete", "mail", status=1)
        connection.rollback()
    assert "Deleted" in cli("queue", "delete", "mail")
    assert "no queue" in cli("queue", "delete", "mail", status=1)
    assert "every database has it" in cli("queue", "delete", "default", status=1)
    assert db.column("select queue from iii.audit_log where action = 'delete'") == ["mail"]


def test_workers_go_on_and_a_deleted_queues_history_expires(iii, db, cli):
    db.declare(old={"keep_completed_days": 7})
    echo = iii.function("echo")(lambda n: n)
    iii.start()
    recent = echo.enqueue(1, queue="old")
    db.until(recent, "completed")
    cli("queue", "delete", "old")
    assert iii.wait(echo.enqueue(2), 30) == 2
    iii.shutdown()
    add_history(db, 5, "old", ago="9 days")
    iii.start()
    eventually(lambda: db.count("iii.job_status where queue = 'old'") == 1)
    assert iii.wait(recent) == 1


def test_a_running_job_is_cancelled_only_if_asked(iii, db, cli):
    release = threading.Event()
    receipt = iii.function("slow")(lambda _: release.wait(30)).enqueue(0)
    iii.start()
    db.until(receipt, "running")
    assert "Cancelled 0 jobs." in cli("jobs", "cancel", "--function", "slow", "-y")
    assert "add --running" in cli("jobs", "cancel", "--status", "running", "-y", status=2)
    assert "Cancelled 1 job." in cli("jobs", "cancel", "--function", "slow", "--running", "-y")
    release.set()
    db.until(receipt, "cancelled")
