"""Schedules and subscriptions, as an application declares them in code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from iii_pgqueue.db.schedules import Definition
from iii_pgqueue.db.topics import Subscription


@dataclass(frozen=True)
class Schedule:
    definition: Definition
    queue: Callable[[], str]
    """Asked late, since the function may be registered after its schedule."""
    metadata: Callable[[datetime], dict[str, Any]]
    """That of a tick's job, as the `on_enqueue` hooks leave it."""

    @cached_property
    def fingerprint(self) -> str:
        return self.definition.fingerprint


@dataclass(frozen=True, slots=True)
class Subscriber:
    topic: str
    function_id: str
    queue: Callable[[], str]
    """Asked late, as a schedule's is."""

    def subscription(self) -> Subscription:
        return Subscription(self.topic, self.function_id, self.queue())


@dataclass(frozen=True, slots=True)
class Condition:
    """iii's `condition_function_id`, which guards the jobs that one trigger makes."""

    function_id: str
    key: str
    value: str
    """Those jobs have this under `key` in their metadata."""
