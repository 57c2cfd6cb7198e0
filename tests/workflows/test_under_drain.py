"""`drain(advance=)`, `drain_async` and `run_job`."""

import asyncio
import contextvars
from contextlib import suppress
from datetime import timedelta

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from iii_pgqueue import WaitTimeout, current_job
from iii_pgqueue.testing import drain, drain_async, run_job, run_job_async
from workflows.effects import insert_async

HOUR = 3600


@pytest.mark.parametrize("settings", [{}, {"message_group_field": "g"}], ids=["plain", "fair"])
def test_time_passes_in_order_and_no_further(iii, db, settings):
    db.declare(default={"backoff_ms": 3 * HOUR * 1000, "max_backoff_ms": 10**9} | settings)
    order = []
    note = iii.function("note")(order.append)

    @iii.function("retried")
    def retried(_):
        assert current_job().attempt == 2
        order.append("retry at 3")

    @iii.function("waits")
    def waits(_):
        job = current_job()
        job.sleep("nap", 2 * HOUR)
        job.once("woke", lambda: order.append("sleep to 2"))
        with suppress(WaitTimeout):
            job.wait_for("never", timedelta(hours=3))
        order.append("timeout at 5")

    retried.enqueue(None), waits.enqueue(None)
    for hours in (4, 1, 7):
        note.enqueue(f"delay to {hours}", delay=hours * HOUR)
    drain(iii, advance=timedelta(hours=2), raise_errors=False)
    assert order == ["delay to 1", "sleep to 2"]
    drain(iii, advance=4 * HOUR)
    assert order[2:] == ["retry at 3", "delay to 4", "timeout at 5"]


def test_run_job_gives_a_handler_its_job_and_returns_the_result(iii):
    @iii.task("t")
    def task(days: int) -> timedelta:
        current_job().sleep("nap", timedelta(days=days))
        return timedelta(days=days * current_job().attempt)

    assert run_job(iii, task.bind(3), advance=timedelta(days=3)) == timedelta(days=3)
    with pytest.raises(WaitTimeout, match="still suspended"):
        asyncio.run(run_job_async(iii, task.bind(3)))


def test_async_handlers_hooks_and_the_lifespan_share_one_loop(iii):
    tenant, loops = contextvars.ContextVar("tenant", default=None), []

    @iii.lifespan
    async def lifespan():
        yield asyncio.get_running_loop()

    @iii.around_job
    async def hook(job):
        await asyncio.sleep(0)
        tenant.set("acme")
        yield

    @iii.function("async")
    async def handler(_):
        assert current_job().resources is asyncio.get_running_loop()
        loops.append(asyncio.get_running_loop())
        return tenant.get()

    plain = iii.function("plain")(lambda _: tenant.get())
    assert [run_job(iii, each.bind(0)) for each in (handler, handler, plain)] == [
        "acme",
        "acme",
        None,
    ]
    assert loops[0] is loops[1]

    async def main():
        await run_job_async(iii, handler.bind(0))
        assert loops[2] is asyncio.get_running_loop()

    asyncio.run(main())


@pytest.mark.parametrize("library", ["psycopg", "sqlalchemy"])
def test_drain_async_stays_inside_the_tests_transaction(iii, db, rows, library):
    @iii.function("f")
    async def handler(_):
        await current_job().once_async("write", lambda: insert_async("step"))
        await current_job().sleep_async("nap", HOUR)

    async def main():
        if library == "psycopg":
            connection, query = await psycopg.AsyncConnection.connect(db.url), "table rows"
        else:
            engine = create_async_engine(db.url.replace("postgresql:", "postgresql+psycopg:"))
            connection, query = AsyncSession(engine), text("table rows")
        await handler.enqueue_async(None, connection=connection)
        ran = await drain_async(iii, connection=connection, advance=HOUR)
        assert [job.status for job in ran] == ["completed"]
        cursor = await connection.execute(query)
        assert (await cursor.fetchall() if library == "psycopg" else cursor.all()) == [("step",)]
        await connection.close()

    asyncio.run(main())
    assert (rows(), db.count("iii.job_status")) == ([], 0)
