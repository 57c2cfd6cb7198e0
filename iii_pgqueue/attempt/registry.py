"""What an application has declared: handlers, schedules, hooks and its framework."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.death import Death
from iii_pgqueue.attempt.declarations import Condition, Schedule, Subscriber
from iii_pgqueue.attempt.handler import Handler
from iii_pgqueue.attempt.integration import Integration
from iii_pgqueue.attempt.job import Job
from iii_pgqueue.attempt.origin import Origin
from iii_pgqueue.db.attempts import RetryOptions
from iii_pgqueue.db.topics import Subscription
from iii_pgqueue.errors import InvalidInput


@dataclass(slots=True)
class EnqueueRequest:
    """A job about to be enqueued. An `on_enqueue` hook may edit `metadata`."""

    function_id: str
    queue: str
    payload: Any
    metadata: dict[str, Any]


@dataclass(slots=True)
class Registry:
    handlers: dict[str, Handler] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    topics: dict[str, dict[str, Subscriber]] = field(default_factory=dict)
    """For each topic, its subscribers by function."""
    conditions: dict[str, list[Condition]] = field(default_factory=dict)
    """By the function that they guard."""
    on_enqueue: list[Callable[[EnqueueRequest], object]] = field(default_factory=list)
    around_job: list[Callable[[Job], Iterator[None] | AsyncIterator[None]]] = field(
        default_factory=list
    )
    lifespan: Callable[[], Any] | None = None
    """A generator function, `def` or `async def`."""
    after_death: list[Callable[[Death], object]] = field(default_factory=list)
    """For error trackers: called in a worker once a job has become a dead letter."""
    before_exit: list[Callable[[], object]] = field(default_factory=list)
    """For telemetry: flushes it, in a forked worker, which runs no inherited `atexit` hook."""
    integration: Integration = field(default_factory=Integration)
    immediate: bool = False
    """Whether a handler's state writes and enqueues commit as they are made."""
    version: int = 0
    """Rises with each declaration, so that a running worker notices."""

    def add_handler(self, handler: Handler, source: Callable[..., Any] | None = None) -> None:
        """`source` is the application's function, if the handler's only wraps that."""
        origin, known = Origin.of(source or handler.function), self.origins.get(handler.id)
        if known and not origin.repeats(known):
            raise InvalidInput(f"function {handler.id!r} is already registered, as {known.name}")
        self.origins[handler.id] = origin
        self.handlers[handler.id] = handler
        self.version += 1

    def rebuild_result(self, function_id: str, value: Any) -> Any:
        """A stored result as its task returned it. Any other function's stays plain JSON."""
        handler = self.handlers.get(function_id)
        return handler.rebuild_result(value) if handler and handler.rebuild_result else value

    def retry_options(self) -> dict[str, RetryOptions]:
        """Those of each function that has any."""
        found: dict[str, RetryOptions] = {}
        for handler in list(self.handlers.values()):
            options: RetryOptions = {}
            if handler.max_retries is not None:
                options["max_retries"] = handler.max_retries
            if isinstance(handler.backoff, int | float):
                options["backoff_ms"] = round(handler.backoff * 1000)
            if handler.on_dead is not None:
                options["on_dead"] = handler.on_dead
            if options:
                found[handler.id] = options
        return found

    def by_number(self) -> dict[str, Handler]:
        """The handlers by their place in a worker's declaration, as a claim names them."""
        return {str(n): each for n, each in enumerate(list(self.handlers.values()), 1)}

    def add_schedule(self, schedule: Schedule) -> None:
        new = schedule.definition
        old = self.schedules.get(new.name, schedule).definition
        if (old.timetable, old.function_id) != (new.timetable, new.function_id):
            raise InvalidInput(f"schedule {new.name!r} is already declared")
        self.schedules[new.name] = schedule
        self.version += 1

    def add_subscriber(self, subscriber: Subscriber) -> None:
        self.topics.setdefault(subscriber.topic, {})[subscriber.function_id] = subscriber
        self.version += 1

    def add_condition(self, function_id: str, condition: Condition) -> None:
        known = self.conditions.setdefault(function_id, [])
        if condition in known:
            return
        if any((each.key, each.value) == (condition.key, condition.value) for each in known):
            raise InvalidInput(
                f"{function_id!r} already has another condition for {condition.value!r}"
            )
        known.append(condition)

    def subscribers(self) -> list[Subscriber]:
        # Copied first, since another thread may be declaring.
        return [each for topic in list(self.topics.values()) for each in list(topic.values())]

    def subscriptions(self) -> list[Subscription]:
        return [each.subscription() for each in self.subscribers()]


def integration_of(attempt: Attempt) -> Integration:
    registry = attempt.context.registry
    assert isinstance(registry, Registry)
    return registry.integration


def report_death(attempt: Attempt) -> None:
    registry = attempt.context.registry
    assert isinstance(registry, Registry)
    if registry.after_death:
        Death.of(attempt).report(registry.after_death)
