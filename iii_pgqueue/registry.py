"""What an application has declared: handlers, schedules, hooks and its framework."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.steps import Op

if TYPE_CHECKING:
    from iii_pgqueue.attempt import Attempt, Job, Transaction
    from iii_pgqueue.cron import Cron
    from iii_pgqueue.store.enqueue import NewJob


@dataclass(frozen=True, slots=True)
class Handler:
    id: str
    function: Callable[[Any], Any]
    queue: str = "default"
    is_async: bool = False
    timeout: float | EllipsisType | None = ...
    """Seconds; None for no limit; `...` for the queue's."""
    atomic: bool = True
    """Whether a framework makes its ORM's writes part of the job's transaction."""
    wants_receipt: bool = False


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    cron: Cron
    function_id: str
    queue: Callable[[], str]
    """Asked late, since the function may be registered after its schedule."""
    job: Callable[[datetime], NewJob]


@dataclass(slots=True)
class EnqueueRequest:
    """A job about to be enqueued. An `on_enqueue` hook may edit `metadata`."""

    function_id: str
    queue: str
    payload: Any
    metadata: dict[str, Any]


class Host:
    """The part that a framework plays. This one plays none."""

    def database_url(self) -> str | None:
        """The application's own database, which then outranks the environment's."""
        return None

    def connection(self, locking: bool = False) -> object | None:
        """The connection that a call joins if it is given none. It outranks a running job.

        A call that is `locking` needs one whose transaction outlasts the call.
        """
        return None

    def session(self, attempt: Attempt) -> Any:
        """The framework's own SQLAlchemy session in the attempt's transaction, if it has one."""
        return None

    def attempt(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        """Wraps an attempt: its hooks, its handler and the commit of its transaction."""
        return body

    def transaction(self, attempt: Attempt) -> Transaction | None:
        """The attempt's transaction, if it is to be on a connection of the framework's."""
        return None


@dataclass(slots=True)
class Registry:
    handlers: dict[str, Handler] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    on_enqueue: list[Callable[[EnqueueRequest], object]] = field(default_factory=list)
    around_job: list[Callable[[Job], Iterator[None]]] = field(default_factory=list)
    host: Host = field(default_factory=Host)
    version: int = 0
    """Rises with each declaration, so that a running worker notices."""

    def add_handler(self, handler: Handler) -> None:
        known = self.handlers.get(handler.id)
        # The same definition may come again, as when its module is reloaded.
        if known and _origin(known.function) != _origin(handler.function):
            raise InvalidInput(
                f"function {handler.id!r} is already registered, as {_origin(known.function)}"
            )
        self.handlers[handler.id] = handler
        self.version += 1

    def add_schedule(self, schedule: Schedule) -> None:
        known = self.schedules.get(schedule.name)
        if known and (repr(known.cron), known.function_id) != (
            repr(schedule.cron),
            schedule.function_id,
        ):
            raise InvalidInput(f"schedule {schedule.name!r} is already declared")
        self.schedules[schedule.name] = schedule
        self.version += 1


def _origin(function: object) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{getattr(named, '__qualname__', '')}"
