"""What the library raises, and the two signals that a handler raises to it."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Self

translators: list[Callable[[str], str]] = []
"""A framework adds one, to name its own commands and settings in place of `iii-pg`'s."""


def in_users_terms(advice: str) -> str:
    for translate in translators:
        advice = translate(advice)
    return advice


class IIIError(Exception):
    """The base of every error of ours. Its message names the cause and shows no password."""

    retryable = True
    """Whether a job gets its other attempts, if its handler lets this through."""

    def __str__(self) -> str:
        return in_users_terms(super().__str__())


class ConfigError(IIIError):
    """The configuration or the database URL is missing or wrong."""


class InvalidInput(IIIError, ValueError):
    """An argument was refused. Nothing was written, and an open transaction is still usable."""

    index: int | None = None
    """Which item of an `enqueue_many` or `enqueue_all` it was, from 0."""
    _among = "payloads"

    def at(self, index: int, among: str = "payloads") -> Self:
        self.index, self._among = index, among
        return self

    def __str__(self) -> str:
        where = "" if self.index is None else f"{self._among}[{self.index}]: "
        return where + super().__str__()


class UnknownQueue(InvalidInput):
    """The queue is not in `iii.queues`."""


class SchemaError(IIIError):
    """The database lacks the schema of this release."""


class NewerSchema(SchemaError):
    """A later release has migrated the database, so this one leaves it alone."""


class DatabaseError(IIIError):
    """PostgreSQL refused a statement of ours."""

    def __init__(self, message: str, sqlstate: str | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class DatabaseUnavailable(DatabaseError):
    """There is no connection, or it broke. A write that was under way may have committed."""


class TransactionError(IIIError):
    """A handler ended or broke the job's transaction."""


class Revoked(IIIError):
    """The attempt timed out, was cancelled or lost its claim, so it can commit nothing."""


class JobFailed(IIIError):
    """The awaited job is dead or was cancelled."""

    def __init__(self, receipt: str, status: str, error: str | None) -> None:
        super().__init__(receipt, status, error)
        self.receipt, self.status, self.error = receipt, status, error

    def __str__(self) -> str:
        cause = f": {self.error.strip().splitlines()[0]}" if self.error else ""
        return f"job {self.receipt} is {self.status}{cause}"


class WaitTimeout(IIIError, TimeoutError):
    """The awaited job did not end in time, or no signal came."""


class WorkflowError(IIIError):
    """A handler used steps or waits in a way that can't work. Its job is dead at once."""

    retryable = False


class StepFailed(IIIError):
    """Stands for a step's recorded error, whose own class can't be rebuilt."""


class Snooze(Exception):
    """Raise in a handler to run the job again later. It spends no attempt."""

    def __init__(
        self, seconds: float | timedelta, whole_queue: bool = False, whole_group: bool = False
    ) -> None:
        super().__init__(seconds, whole_queue, whole_group)
        self.seconds, self.whole_queue, self.whole_group = seconds, whole_queue, whole_group


class Reject(Exception):
    """Raise in a handler to move the job to the dead letters with no retry."""

    def __init__(self, reason: str = "rejected by the handler") -> None:
        super().__init__(reason)
        self.reason = reason
