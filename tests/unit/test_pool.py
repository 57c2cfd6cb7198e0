"""The connection pool, on a real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from iii_pgqueue import DatabaseUnavailable
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.sync_async import run, run_async
from support import eventually


@pytest.fixture
def pool(database_url):
    with closing(Pool(database_url, limit=1)) as pool:
        yield pool


def test_at_its_limit_a_caller_waits_for_the_next_release(pool):
    held = run(pool.acquire())
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(run, pool.acquire())
        with pytest.raises(TimeoutError):
            waiter.result(0.05)
        pool.release(held)
        assert waiter.result(30) is held


def test_a_cancelled_waiter_keeps_no_place(pool):
    async def main():
        held = await run_async(pool.acquire())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run_async(pool.acquire()), 0.01)
        pool.release(held)
        assert await asyncio.wait_for(run_async(pool.acquire()), 30) is held

    asyncio.run(main())


def test_a_connection_that_is_in_a_transaction_or_was_ended_is_not_lent_again(pool, db):
    first = run(pool.acquire())
    run(first.batch(["begin"]))
    pool.release(first)
    second = run(pool.acquire())
    assert second is not first

    pool.release(second)
    db.rows("select pg_terminate_backend(%s)", second.pgconn.backend_pid)
    eventually(second.hung_up)
    assert run(run(pool.acquire()).batch(["select 1"])) == ["1"]


def test_a_failed_connection_frees_its_place(cluster):
    pool = Pool(cluster.url_for("absent"), limit=1)
    for _ in range(2):
        with pytest.raises(DatabaseUnavailable, match="absent"):
            run(pool.acquire())
