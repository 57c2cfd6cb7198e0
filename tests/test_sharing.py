"""A job's connection is shared by its tasks and threads, and then by later jobs."""

import asyncio
import threading
import uuid

import pytest

from iii_pgqueue import InvalidInput, current_job
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.sync_async import run

INCREMENT = [{"type": "increment", "path": "", "by": 1}]


def test_threads_and_tasks_take_turns(iii):
    @iii.function("f")
    async def handler(_):
        await current_job().connection_async()
        plain = [asyncio.to_thread(iii.state.update, "s", "n", INCREMENT) for _ in range(8)]
        await asyncio.gather(
            *plain, *(iii.state.update_async("s", "n", INCREMENT) for _ in range(8))
        )

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert (iii.job(receipt).attempt, iii.state.get("s", "n")) == (1, 16)


def test_a_role_or_setting_ends_with_its_job(iii, db):
    db.declare(default={"concurrency": 1})
    role = f"tenant_{uuid.uuid4().hex}"
    db.rows(f"create role {role}")

    @iii.function("f")
    def handler(_):
        connection = current_job().connection
        found = connection.execute("select current_user, current_setting('search_path')").fetchone()
        connection.execute(f"set role {role}; set search_path = tenant")
        return found

    first, second = handler.enqueue_many([1, 2])
    iii.run(burst=True)
    assert iii.wait(first) == iii.wait(second) == ["postgres", '"$user", public']


def test_plain_calls_that_contend_on_the_event_loop_wait_their_turn(iii, db):
    db.declare(default={"max_retries": 1})

    @iii.function("f")
    async def handler(_):
        iii.state.update("s", "n", INCREMENT)
        await asyncio.sleep(0.01)

    handler.enqueue_many(range(12))
    iii.run(burst=True)
    assert (iii.state.get("s", "n"), db.count("iii.attempts")) == (12, 12)
    assert db.count("iii.reruns") == 0


@pytest.mark.parametrize(
    "wrap", [RuntimeError, lambda error: ExceptionGroup("", [error, KeyError()])]
)
def test_a_wrapped_deadlock_spends_an_attempt_too(iii, db, wrap):
    db.declare(default={"backoff_ms": 1})
    barrier, runs = threading.Barrier(2, timeout=30), []

    @iii.function("f")
    def handler(keys):
        runs.append(keys)
        iii.state.get("s", keys[0], lock=True)
        if len(runs) <= 2:
            barrier.wait()
        try:
            iii.state.get("s", keys[1], lock=True)
        except Exception as error:
            raise wrap(error) from None

    handler.enqueue_many(["ab", "ba"])
    iii.run(burst=True)
    assert len(runs) == 3
    outcomes = db.column("select outcome from iii.attempts order by 1")
    assert (outcomes, db.count("iii.reruns")) == (["completed", "completed", "failed"], 0)


def test_a_lock_needs_a_transaction(iii):
    with pytest.raises(InvalidInput, match="would hold nothing"):
        iii.state.get("s", "k", lock=True)


def test_a_job_may_cancel_itself(iii, db):
    receipt = iii.register_function("f", lambda _: iii.cancel(current_job().id, True)).enqueue(0)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["cancelled"]


def test_a_connection_in_use_as_its_worker_stops_is_closed_afterwards(db):
    pool = Pool(db.url)
    connection = run(pool.acquire())
    pool.close_for_good()
    pool.release(connection)
    assert connection.broken
