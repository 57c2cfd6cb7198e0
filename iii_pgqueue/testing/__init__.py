"""Helpers for the tests of an application. They run the real SQL, on the test's connection."""

from __future__ import annotations

import asyncio
from typing import TypedDict, TypeVar, Unpack

from iii_pgqueue import codec
from iii_pgqueue.client.call import Call
from iii_pgqueue.client.client import Client
from iii_pgqueue.db import testing
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.errors import JobFailed, WaitTimeout
from iii_pgqueue.sync_async import run
from iii_pgqueue.testing.inline import InlineWorker, Options
from iii_pgqueue.testing.transactions import plain_form_of
from iii_pgqueue.worker.event_loop import EventLoop

__all__ = ["drain", "drain_async", "enqueued", "reset", "run_job", "run_job_async"]

Result = TypeVar("Result")

# One for every drain of a process, since an application's async clients are bound to their loop.
_loop = EventLoop()


def enqueued(
    iii: Client, function_id: str | None = None, *, connection: object = None
) -> list[JobRecord]:
    """The jobs that wait to run, in the order in which they were enqueued."""
    name = None if function_id is None else codec.name(function_id, "function_id")
    return run(testing.enqueued(iii.internals.router.target(connection), name))


class DrainOptions(TypedDict, total=False):
    scheduled: bool
    advance: Duration | None
    raise_errors: bool
    max_jobs: int


def drain(
    iii: Client, *, connection: object = None, **options: Unpack[DrainOptions]
) -> list[JobRecord]:
    """Run the jobs that are due, and those that they enqueue, one at a time.

    It raises the first error of a handler; without `raise_errors`, it retries at once instead.
    `advance` also runs what would come due if that much time passed, and `scheduled` every delayed
    and snoozed job. Returns each job that ran, as it ended up.
    """
    return InlineWorker(iii, connection, _loop).drain(_options(**options))


async def drain_async(
    iii: Client, *, connection: object = None, **options: Unpack[DrainOptions]
) -> list[JobRecord]:
    """`drain`, with async handlers on the caller's loop."""
    chosen, loop = _options(**options), EventLoop(asyncio.get_running_loop())
    try:
        plain = await plain_form_of(connection)
        ran: list[JobRecord] = await iii.internals.registry.integration.run_in_test_thread(
            lambda: InlineWorker(iii, plain, loop).drain(chosen)
        )
    finally:
        loop.close(0)
    if hasattr(connection, "expire_all"):
        connection.expire_all()
    return ran


def _options(
    scheduled: bool = False,
    advance: Duration | None = None,
    raise_errors: bool = True,
    max_jobs: int = 1000,
) -> Options:
    seconds = None if advance is None else codec.seconds(advance, "advance")
    return Options(scheduled, seconds, raise_errors, max_jobs)


def run_job(
    iii: Client, call: Call[Result], *, connection: object = None, **options: Unpack[DrainOptions]
) -> Result:
    """Run one call as a job, so that its handler has `current_job()`, and return its result.

    It drains, so whatever else is due runs too.
    """
    (receipt,) = iii.enqueue_all([call], connection=connection)
    drain(iii, connection=connection, **options)
    return _result_of(call, iii.job(receipt, connection=connection))


async def run_job_async(
    iii: Client, call: Call[Result], *, connection: object = None, **options: Unpack[DrainOptions]
) -> Result:
    (receipt,) = await iii.enqueue_all_async([call], connection=connection)
    await drain_async(iii, connection=connection, **options)
    return _result_of(call, await iii.job_async(receipt, connection=connection))


def _result_of(call: Call[Result], job: JobRecord | None) -> Result:
    assert job is not None
    if job.status in ("dead", "cancelled"):
        raise JobFailed(job.id, job.status, job.last_error)
    if job.status != "completed":
        raise WaitTimeout(f"job {job.id} is still {job.status}; `advance=` lets time pass")
    return call.rebuild_result(job.result)


def reset(iii: Client, *, connection: object = None) -> None:
    """Delete every job, attempt and state key, and resume every queue."""
    run(testing.reset(iii.internals.router.target(connection)))
