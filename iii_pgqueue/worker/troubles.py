"""Why a worker claims nothing from a queue, and when it tries that queue again.

One exchange serves all the queues, so one that fails would fail the others. After a failure each
gets an exchange of its own, and one that fails that too is left out of the rest until it passes.

Threads: the "exchange" thread writes it, and the "monitor" and "lookups" threads read it.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from iii_pgqueue.worker.service import one_line

_LONGEST_PAUSE = 1.0


class Trouble(NamedTuple):
    kind: Literal["exchange", "migration", "paused"]
    reason: str
    since: float
    """By the monotonic clock."""


class Troubles:
    def __init__(self) -> None:
        self.current: dict[str | None, Trouble] = {}
        """By queue. One that stops them all is under None."""
        self.apart: dict[str, float] = {}
        """The queues that get exchanges of their own, each with the time of its next."""

    def set_apart(self, queues: Iterable[str]) -> None:
        self.apart.update(dict.fromkeys(queues, 0.0))

    def failed(self, queue: str | None, error: Exception) -> None:
        now = time.monotonic()
        self._note(queue, Trouble("exchange", one_line(error), now))
        if queue is not None:
            self.current.pop(None, None)  # the database answered
            self.apart[queue] = now + min(now - self.current[queue].since, _LONGEST_PAUSE)

    def answered(self, queue: str, limited: str | None, now: float) -> None:
        """`limited` is that of the queue's claim."""
        if self.current or self.apart:
            self.apart.pop(queue, None)
            self.current.pop(None, None)
        if limited == "migration":
            self._note(queue, Trouble("migration", "a migration holds all claims", now))
        elif limited == "paused":
            self._note(queue, Trouble("paused", "it is paused, or a handler snoozed it", now))
        elif self.current:
            self.current.pop(queue, None)

    def keep_only(self, queues: Iterable[str]) -> None:
        for queue in {*self.current, *self.apart} - {*queues, None}:
            assert queue is not None
            self.current.pop(queue, None)
            self.apart.pop(queue, None)

    def _note(self, queue: str | None, trouble: Trouble) -> None:
        old = self.current.get(queue)
        same = old is not None and old.kind == trouble.kind
        self.current[queue] = trouble._replace(since=old.since) if old and same else trouble
