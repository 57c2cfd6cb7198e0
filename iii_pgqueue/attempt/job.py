"""What a handler sees of its attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar, overload

import psycopg

from iii_pgqueue import codec
from iii_pgqueue.attempt import pending
from iii_pgqueue.attempt.attempt import Attempt, current
from iii_pgqueue.attempt.handler import ChildCall
from iii_pgqueue.attempt.steps import steps_of
from iii_pgqueue.attempt.waits import waits_of
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.db.steps import StepId
from iii_pgqueue.errors import IIIError, JobFailed
from iii_pgqueue.sync_async import Op, run, run_async, twins

T = TypeVar("T")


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
        self._last_progress: Any = details.get("progress")
        self._resumes_by_progress = False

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
        return run(self._attempt.lend()).connection()

    async def connection_async(self) -> psycopg.AsyncConnection[Any]:
        return (await run_async(self._attempt.lend())).async_connection()

    @property
    def last_progress(self) -> Any:
        """The last value given to `progress`, in this attempt or an earlier one."""
        self._resumes_by_progress = True
        return self._last_progress

    def _progress(self, value: Any) -> Op[None]:
        """Record progress at once. It outlives a failed attempt, as `last_progress`."""
        text = codec.encode(value, "progress")
        self._attempt.check()
        if not (yield from self._replaying()):
            yield from pending.record_progress(self._attempt, text)
            self._last_progress = codec.decode(text)

    progress, progress_async = twins(_progress)

    def _replaying(self) -> Op[bool]:
        """Whether the handler is still behind where an earlier run got to."""
        details = self._attempt.claimed.details()
        # A handler that skips ahead by `last_progress` may never pass its last recorded step.
        if not details.get("has_steps") or (self._resumes_by_progress and not details["wait_step"]):
            return False
        steps = steps_of(self._attempt)
        yield from steps.load()
        return steps.last_recorded is not None

    def _once(self, name: str, fn: Callable[[], Any]) -> Op[Any]:
        """Call `fn` unless an earlier run did, and return its result as JSON holds it.

        What `fn` does in the database commits with the record of the step.
        """
        return steps_of(self._attempt).once(_step_name(name), fn)

    once, once_async = twins(_once)

    def _has_step(self, name: str) -> Op[bool]:
        """Whether a step of this name is recorded."""
        return StepId(_step_name(name)) in (yield from steps_of(self._attempt).load())

    has_step, has_step_async = twins(_has_step)

    def call(self, name: str, call: ChildCall[T]) -> T:
        """Enqueue a child once, wait for it, and return its result. Raises `JobFailed`."""
        result: T = run(waits_of(self._attempt).call(_step_name(name), call))
        return result

    async def call_async(self, name: str, call: ChildCall[T]) -> T:
        result: T = await run_async(waits_of(self._attempt).call(_step_name(name), call))
        return result

    @overload
    def gather(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    def gather(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: bool
    ) -> list[T | JobFailed]: ...
    def gather(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Enqueue children once, wait for them all, and return their results in order."""
        return run(waits_of(self._attempt).gather(_step_name(name), calls, return_exceptions))

    @overload
    async def gather_async(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    async def gather_async(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: bool
    ) -> list[T | JobFailed]: ...
    async def gather_async(
        self, name: str, calls: Iterable[ChildCall[T]], *, return_exceptions: bool = False
    ) -> list[Any]:
        waits = waits_of(self._attempt)
        return await run_async(waits.gather(_step_name(name), calls, return_exceptions))

    def _sleep(self, name: str, until: Duration | datetime) -> Op[None]:
        """Wait for a duration, or until a time."""
        if not isinstance(until, datetime):
            return waits_of(self._attempt).sleep(_step_name(name), codec.seconds(until, "a sleep"))
        if until.utcoffset() is None or not 1970 < until.year < 9999:
            problem = "a sleep's end must have a time zone, and a year from 1971 to 9998"
            steps_of(self._attempt).mistake(problem)
        return waits_of(self._attempt).sleep(_step_name(name), until.astimezone(UTC))

    sleep, sleep_async = twins(_sleep)

    def _wait_for(self, name: str, timeout: Duration | None = None) -> Op[Any]:
        """The data of the next signal with this name. Raises `WaitTimeout`."""
        seconds = None if timeout is None else codec.seconds(timeout, "timeout")
        return waits_of(self._attempt).wait_for(_step_name(name), seconds)

    wait_for, wait_for_async = twins(_wait_for)


def _step_name(name: str) -> str:
    return codec.name(name, "the step's name")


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
