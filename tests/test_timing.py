"""When a job runs: delays, priorities, snoozes, pauses and cancellation."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from iii_pgqueue import JobFailed, Snooze, current_job
from iii_pgqueue.db import queues
from iii_pgqueue.sync_async import run
from support import eventually

HANDLERS = """
    iii.register_function("noop", lambda _: None)

    @iii.function("snooze", queue="q")
    def snooze(payload):
        iii.state.set("runs", current_job().id, True)
        if not Path("snoozed").exists():
            mark("snoozed")
            raise Snooze(payload["seconds"], payload.get("whole_queue", False))

    @iii.function("sync", queue="q")
    def until_cancelled(_):
        job = current_job()
        job.connection.execute("insert into iii.state (scope, key, value) values ('s', 'k', '1')")
        mark("started")
        while not job.cancelled:
            time.sleep(0.01)
        mark("noticed")
        pause_until("return")

    @iii.function("async", queue="q")
    async def for_ever(_):
        await iii.state.set_async("s", "k", 1)
        mark("started")
        try:
            await asyncio.Event().wait()
        finally:
            mark("noticed")
"""


@pytest.fixture
def workers(db, project, kind):
    """Two processes, which hardly poll: whatever starts was announced or foreseen."""
    db.declare(q=kind | {"poll_interval_ms": 600_000, "backoff_ms": 100})
    project.write(HANDLERS)
    project.worker("--processes", "2")
    eventually(lambda: db.count("iii.workers") == 2)


def set_paused(iii, paused):
    return run(queues.set_paused(iii.internals.router.pool, "q", paused))


@pytest.mark.parametrize("priority", [0, 5])
def test_a_delayed_job_starts_when_it_is_due_and_no_sooner(iii, workers, priority):
    at = datetime.now(UTC) + timedelta(seconds=0.6)
    later = iii.enqueue("noop", {"g": 0}, queue="q", delay=timedelta(days=7))
    made = [
        iii.enqueue("noop", {"g": 1}, queue="q", run_at=at, priority=priority),
        iii.enqueue("noop", {"g": 2}, queue="q", delay=0.3, priority=priority),
        iii.enqueue("noop", {"g": 3}, queue="q", run_at=datetime(1, 1, 1, tzinfo=UTC)),
    ]
    for receipt in made:
        iii.wait(receipt, 30)
    first, second, _ = map(iii.job, made)
    assert first.started_at >= at
    assert second.started_at >= second.enqueued_at + timedelta(seconds=0.3)
    assert iii.job(later).status == "scheduled"


def test_higher_priorities_go_first(iii, db, project, kind):
    db.declare(q=kind | {"concurrency": 1})
    priorities = [(n * 37) % 41 - 20 for n in range(120)]
    for n, priority in enumerate(priorities):
        iii.enqueue("noop", {"g": n}, queue="q", priority=priority)
    project.write(HANDLERS)
    project.burst("--processes", "2")
    ran = db.column("select priority from iii.job_status order by started_at")
    assert ran == sorted(priorities, reverse=True)


def test_an_urgent_job_overtakes_a_backlog_that_is_being_drained(iii, db):
    db.declare(default={"concurrency": 1})
    ran = []

    @iii.function("f")
    def handler(n):
        ran.append(n)
        if n == 5:
            handler.enqueue("low", priority=-1)
            handler.enqueue("urgent", priority=1)

    handler.enqueue_many(range(10))
    iii.run(burst=True)
    assert ran == [*range(6), "urgent", *range(6, 10), "low"]


def test_priority_field_reads_the_payload(iii, db):
    db.declare(q={"priority_field": "p", "max_priority": 5})
    iii.enqueue_many("f", [{"p": 3}, {"p": 99}, {"p": "high"}, {}, 7], queue="q")
    assert db.column("select priority from iii._jobs order by seq") == [3, 5, 0, 0, 0]


def test_a_snooze_spends_no_attempt_and_keeps_the_jobs_place(iii, db, workers, kind):
    first = iii.enqueue("snooze", {"g": 1, "seconds": 0.3}, queue="q")
    second = iii.enqueue("noop", {"g": 1}, queue="q")
    db.until_drained()
    first, second = iii.job(first), iii.job(second)
    assert (first.attempt, db.outcomes(first.id)) == (1, ["completed"])
    assert first.started_at >= first.enqueued_at + timedelta(seconds=0.3)
    assert not kind or second.started_at >= first.finished_at


def test_a_snooze_can_stop_the_whole_queue(iii, db, workers):
    iii.enqueue("snooze", {"g": 1, "seconds": 1.5, "whole_queue": True}, queue="q")
    until = eventually(lambda: db.value("select snoozed_until from iii.queues where name = 'q'"))
    other = iii.enqueue("noop", {"g": 2}, queue="q")
    db.until_drained()
    assert iii.job(other).started_at >= until


def test_a_snooze_of_no_duration_is_a_failure(iii, db):
    db.declare(default={"max_retries": 1})

    def handler(_):
        raise Snooze("soon")

    receipt = iii.register_function("f", handler).enqueue(None)
    iii.run(burst=True)
    assert "a snooze must be seconds" in iii.job(receipt).last_error


def test_a_paused_queue_takes_jobs_and_starts_none(iii, db, workers):
    assert [set_paused(iii, True), set_paused(iii, True)] == [True, False]
    receipt = iii.enqueue("noop", {"g": 1}, queue="q")
    iii.wait(iii.enqueue("noop", None, queue="default"), 30)
    assert db.status(receipt) == "queued"
    set_paused(iii, False)
    iii.wait(receipt, 30)


def test_a_waiting_job_can_be_cancelled_once(iii, db, workers):
    head = iii.enqueue("noop", {"g": 1}, queue="q", delay=3600)
    behind = iii.enqueue("noop", {"g": 1}, queue="q")
    assert [iii.cancel(head), iii.cancel(head)] == [True, False]
    with pytest.raises(JobFailed, match="is cancelled"):
        iii.wait(head)
    iii.wait(behind, 30)
    assert not iii.cancel(behind, running=True)
    assert db.column("select job_id::text from iii.audit_log where action = 'cancel'") == [head]


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_running_job_is_cancelled_only_on_request(iii, db, project, workers, kind, style):
    receipt = iii.enqueue(style, {"g": 1}, queue="q")
    behind = iii.enqueue("noop", {"g": 1}, queue="q")
    project.until("started")
    assert not iii.cancel(receipt)
    assert iii.cancel(receipt, running=True)
    project.until("noticed")
    if style == "sync":
        # Its transaction has ended, so the key is free; but it keeps its slot and its group.
        iii.state.delete("s", "k")
        assert db.status(receipt) == "running"
        assert not kind or db.status(behind) == "queued"
    project.mark("return")
    db.until_drained()
    assert (db.status(receipt), db.outcomes(receipt)) == ("cancelled", ["cancelled"])
    assert db.count("iii.state") == 0


def test_a_job_that_returns_just_after_its_cancel_commits_nothing(iii, db):
    @iii.function("f")
    def handler(_):
        iii.state.set("s", "k", 1)
        thread = threading.Thread(target=iii.cancel, args=[current_job().id, True])
        thread.start()
        thread.join()

    receipt = handler.enqueue(None)
    neighbours = iii.register_function("noop", str).enqueue_many(range(9))
    iii.run(burst=True)
    assert (db.status(receipt), db.count("iii.state")) == ("cancelled", 0)
    assert [db.outcomes(each) for each in neighbours] == [["completed"]] * 9


def test_a_burst_does_not_wait_for_a_snoozed_queue(iii, db):
    db.declare(default={"concurrency": 1})

    def handler(_):
        raise Snooze(3600, whole_queue=True)

    made = iii.register_function("f", handler).enqueue_many([1, 2])
    iii.run(burst=True)
    assert list(map(db.status, made)) == ["scheduled", "queued"]
