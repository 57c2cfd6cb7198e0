"""Helpers for the tests of an application. They run the real SQL, on the test's connection."""

from __future__ import annotations

from iii_pgqueue import codec
from iii_pgqueue.client.client import Client
from iii_pgqueue.db import testing
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.sync_async import run
from iii_pgqueue.testing.inline import InlineWorker

__all__ = ["drain", "enqueued", "reset"]


def enqueued(
    iii: Client, function_id: str | None = None, *, connection: object = None
) -> list[JobRecord]:
    """The jobs that wait to run, in the order in which they were enqueued."""
    name = None if function_id is None else codec.name(function_id, "function_id")
    return run(testing.enqueued(iii.internals.router.target(connection), name))


def drain(
    iii: Client,
    *,
    connection: object = None,
    scheduled: bool = False,
    raise_errors: bool = True,
    max_jobs: int = 1000,
) -> list[JobRecord]:
    """Run the jobs that are due, and those that they enqueue, one at a time in this thread.

    It raises the first error of a handler; without `raise_errors`, it retries at once instead.
    `scheduled` also runs delayed and snoozed jobs. Returns each job that ran, as it ended up.
    """
    return InlineWorker(iii, connection).drain(scheduled, raise_errors, max_jobs)


def reset(iii: Client, *, connection: object = None) -> None:
    """Delete every job, attempt and state key, and resume every queue."""
    run(testing.reset(iii.internals.router.target(connection)))
