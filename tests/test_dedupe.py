"""`dedupe_key`, while the job waits and for a set time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import eventually

HANDLERS = """
    iii.register_function("noop", lambda _: None)
    iii.register_function("read", lambda _: iii.state.get("s", "version"))

    @iii.function("gated", queue="q")
    def gated(_):
        mark("started")
        pause_until("go")
        if not Path("mended").exists():
            raise ValueError

    @iii.function("fan_in", queue="q")
    def fan_in(_):
        return iii.enqueue("nobody", {"g": 0}, queue="q", dedupe_key="k")
"""


@pytest.fixture
def add(iii, db, project, kind):
    db.declare(q=kind | {"backoff_ms": 0})
    project.write(HANDLERS)
    project.worker("--processes", "2")
    return lambda function, g=0, **options: iii.enqueue(
        function, {"g": g}, **{"queue": "q", "dedupe_key": "k"} | options
    )


def test_concurrent_producers_get_one_receipt(add, db):
    with ThreadPoolExecutor(8) as threads:
        made = set(threads.map(lambda _: add("noop", delay=3600), range(64)))
    assert len(made) == db.count("iii.job_status") == 1
    assert add("noop", queue="default", delay=3600) not in made


def test_handlers_get_one_receipt(iii, add, db):
    made = [add("fan_in", g, dedupe_key=None) for g in range(1, 21)]
    assert len({iii.wait(receipt, 30) for receipt in made}) == 1


def test_the_key_is_free_once_the_job_starts_or_is_cancelled(iii, add, db, project):
    first = add("gated")
    project.until("started")
    second = add("noop", 1, delay=3600)
    assert second != first
    # Neither retries nor a redrive touch the key that the second job now has.
    project.mark("go")
    db.until(first, "dead")
    project.mark("mended")
    iii.trigger({"function_id": "iii::queue::redrive", "payload": {"queue": "q"}})
    iii.wait(first, 30)
    assert add("noop") == second
    iii.cancel(second)
    assert add("noop") not in (first, second)


def test_the_job_does_not_start_before_a_duplicate_commits(iii, add, db):
    db.rows("update iii.queues set paused = true")
    receipt = add("read")
    with db.connect() as connection:
        iii.state.set("s", "version", 2, connection=connection)
        assert add("read", connection=connection) == receipt
        db.rows("update iii.queues set paused = false")
        iii.wait(add("noop", 1, dedupe_key=None), 30)
        assert iii.job(receipt).attempt == 0
    assert iii.wait(receipt, 30) == 2


def test_a_rolled_back_enqueue_does_not_hold_the_key(add, db):
    with db.connect() as connection, ThreadPoolExecutor(1) as thread:
        lost = add("noop", connection=connection)
        waiting = thread.submit(add, "noop")
        eventually(lambda: db.count("pg_locks where not granted"))
        connection.rollback()
        assert waiting.result() != lost
    db.until(waiting.result(), "completed")


def test_dedupe_for_holds_the_key_whatever_becomes_of_the_job(iii, add, db):
    first = add("noop", dedupe_for=3600)
    iii.wait(first, 30)
    assert add("noop", dedupe_for=3600) == add("noop") == first
    db.rows("update iii._dedupe set expires_at = now()")
    assert add("noop", dedupe_for=3600) != first


def test_dedupe_for_extends_the_key_of_a_waiting_job(iii, add, db):
    db.rows("update iii.queues set paused = true")
    first = add("noop")
    assert add("noop", dedupe_for=3600) == first
    db.rows("update iii.queues set paused = false")
    iii.wait(first, 30)
    assert add("noop") == first


def test_overlapping_duplicates_cannot_keep_a_job_from_starting(iii, add, db):
    db.rows("update iii.queues set paused = true")
    first = add("noop")
    with db.connect() as early, db.connect() as late:
        assert add("noop", connection=early) == first
        db.rows("update iii.queues set paused = false")
        eventually(lambda: not db.count("iii._dedupe"))
        second = add("noop", connection=late)
        early.commit()
        iii.wait(first, 30)
    iii.wait(second, 30)
    assert second != first
    assert db.count("iii._unstarted") == 0


def test_a_job_that_is_put_off_leaves_its_slot_to_others(iii, db):
    db.declare(default={"concurrency": 1, "poll_interval_ms": 600_000})
    noop = iii.register_function("noop", str)
    noop.enqueue(0, dedupe_key="k", priority=1)
    others = noop.enqueue_many(range(20))
    with db.connect() as connection:
        noop.enqueue(0, dedupe_key="k", connection=connection)
        iii.start()
        iii.wait(others[-1], 30)
    db.until_drained()
    assert db.count("iii.attempts") == 21
