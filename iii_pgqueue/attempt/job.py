"""What a handler sees of its attempt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psycopg

from iii_pgqueue import codec
from iii_pgqueue.attempt.attempt import Attempt, current
from iii_pgqueue.db import attempts
from iii_pgqueue.db.call import LOCK_FAILURES, Call
from iii_pgqueue.errors import DatabaseError, IIIError
from iii_pgqueue.sync_async import Invoke, Op, run, run_async, twins


class Job:
    """The running job."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        details = attempt.claimed.details()
        self.id: str = attempt.id
        """The receipt. It is the same on every attempt, so it serves as an idempotency key."""
        self.queue: str = attempt.claim.queue
        self.function_id: str = attempt.handler.id
        self.attempt: int = int(attempt.claimed.attempt)
        self.metadata: dict[str, Any] = details.get("metadata") or {}
        self.last_progress: Any = details.get("progress")

    @classmethod
    def of(cls, attempt: Attempt) -> Job:
        job: Job = attempt.job or cls(attempt)
        attempt.job = job
        return job

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.function_id!r} attempt {self.attempt}>"

    @property
    def cancelled(self) -> bool:
        """Whether the attempt timed out, was cancelled or lost its claim, and so should return."""
        return self._attempt.revoked is not None

    @property
    def stopping(self) -> bool:
        """Whether the worker is shutting down."""
        return self._attempt.context.stopping

    @property
    def resources(self) -> Any:
        """What the application's `lifespan` yielded."""
        return self._attempt.context.resources

    @property
    def connection(self) -> psycopg.Connection[Any]:
        """A connection inside the job's transaction, which commits when the job completes."""
        return run(self._attempt.join()).connection()

    async def connection_async(self) -> psycopg.AsyncConnection[Any]:
        return (await run_async(self._attempt.join())).async_connection()

    def _once(self, name: str, fn: Callable[[], Any]) -> Op[Any]:
        """Call `fn` unless an earlier attempt did, and return its result as JSON holds it."""
        step = codec.name(name, "the step's name")
        stored = yield from self._commit(attempts.read_step_call(self._attempt.attempt_id, step))
        if stored is None:
            value = codec.encode((yield Invoke(fn)), f"the result of step {step!r}")
            stored = yield from self._commit(
                attempts.record_step_call(self._attempt.attempt_id, step, value)
            )
        return codec.decode(stored)

    once, once_async = twins(_once)

    def _progress(self, value: Any) -> Op[None]:
        """Record progress at once. It outlives a failed attempt, as `last_progress`."""
        text = codec.encode(value, "progress")
        yield from self._commit(attempts.record_progress_call(self._attempt.attempt_id, text))
        self.last_progress = codec.decode(text)

    progress, progress_async = twins(_progress)

    def _commit(self, call: Call) -> Op[str | None]:
        attempt = self._attempt
        while True:
            try:
                return (yield from attempt.outlast_outage(lambda: attempt.context.call(call)))
            except DatabaseError as error:
                # Someone is cancelling the job or taking it back. The next try will tell.
                if error.sqlstate not in LOCK_FAILURES:
                    raise


def current_attempt() -> Attempt:
    attempt = current.get()
    if attempt is None:
        raise IIIError(
            "there is no current job: this code is not running in a handler, or is in a thread "
            "that was started without `contextvars.copy_context()`"
        )
    return attempt


def current_job() -> Job:
    """The job whose handler is running."""
    return Job.of(current_attempt())
