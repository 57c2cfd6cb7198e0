"""Which of a process's jobs may hold a database connection, so that no queue takes them all.

A job that waits for a lock keeps its connection. So a queue that holds none may open one beyond
the limit, and goes on however long the others wait.

Threads: any handler may take a turn and give it back. The "monitor" thread calls `review`.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from iii_pgqueue.db.exchange import Claim
from iii_pgqueue.errors import Revoked
from iii_pgqueue.sync_async import Await, Op, StallsLoop

# After a refusal the jobs leave this many free, for long enough that the exchange, the listener and
# the heartbeat can connect. Each of those tries again within a second.
_LEFT_FREE = 3
_LEFT_FREE_SECONDS = 3.0


class Holder(Protocol):
    """An attempt."""

    claim: Claim

    @property
    def revoked(self) -> object: ...


class NeedsConnection(Protocol):
    """A job's transaction, or a connection that a framework opens for the job apart from it."""

    pool_capacity: int | None
    on_close: Callable[[], object] | None
    """To call once, when it has given the connection up."""

    def connect(self) -> Op[None]: ...


class JobConnections:
    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.refusal: str | None = None
        """Why the last connection was refused, while the limit is lowered for that."""
        # Reentrant, since the collector may close an abandoned `take` in a thread that holds it.
        self._lock = threading.RLock()
        self._holders: Counter[Holder] = Counter()
        self._by_queue: Counter[str] = Counter()
        self._waiters: dict[str, dict[Future[None], Holder]] = {}  # by queue, oldest first
        self._lowered_to, self._lowered_until = math.inf, 0.0

    @property
    def over(self) -> bool:
        """Whether a connection that is given back must be closed, to make room on the server."""
        return len(self._holders) > self._lowered_to

    def waiting(self) -> set[Holder]:
        with self._lock:
            return {holder for line in self._waiters.values() for holder in line.values()}

    def take(self, holder: Holder) -> Op[None]:
        """Wait for a turn. One who has a turn gets another at once, or two could deadlock."""
        queue = holder.claim.queue
        # Those who would give a turn back may be tasks of the loop that we'd stall.
        overdraw = not self._has_room(queue) and (yield StallsLoop())
        with self._lock:
            free = queue not in self._waiters and self._has_room(queue)
            if free or overdraw or holder in self._holders:
                self._add(holder)
                return
            turn = Future[None]()
            self._waiters.setdefault(queue, {})[turn] = holder
        try:
            yield Await(turn)
        except BaseException:
            if not turn.cancel() and turn.exception() is None:
                self.give_back(holder)
            raise

    def give_back(self, holder: Holder) -> None:
        with self._lock:
            self._holders[holder] -= 1
            if not self._holders[holder]:
                del self._holders[holder]
                self._by_queue[holder.claim.queue] -= 1
                self._hand_out()

    def refused(self, reason: str, connected: int) -> None:
        """The server would not give one more than the `connected` that jobs have."""
        with self._lock:
            if connected and self.refusal is None:
                self.refusal = reason
                self._lowered_to = max(connected - _LEFT_FREE, 1)
                self._lowered_until = time.monotonic() + _LEFT_FREE_SECONDS

    def review(self) -> None:
        """Raise a lowered limit when it is time, and let go of waiters that were revoked."""
        with self._lock:
            if time.monotonic() >= self._lowered_until:
                self.refusal, self._lowered_to = None, math.inf
            for queue, line in list(self._waiters.items()):
                for turn in [turn for turn, holder in line.items() if holder.revoked]:
                    self._leave_line(queue, turn)
                    if turn.set_running_or_notify_cancel():
                        turn.set_exception(Revoked("the attempt ended while it waited to connect"))
            self._hand_out()

    def _has_room(self, queue: str) -> bool:
        taken = len(self._holders)
        return taken < self._lowered_to and (taken < self.limit or not self._by_queue[queue])

    def _add(self, holder: Holder) -> None:
        self._by_queue[holder.claim.queue] += holder not in self._holders
        self._holders[holder] += 1

    def _hand_out(self) -> None:
        """To the queue that holds the fewest. Among equals, they take turns."""
        while ready := [queue for queue in self._waiters if self._has_room(queue)]:
            queue = min(ready, key=self._by_queue.__getitem__)
            self._waiters[queue] = line = self._waiters.pop(queue)
            turn, holder = next(iter(line.items()))
            self._leave_line(queue, turn)
            if turn.set_running_or_notify_cancel():
                self._add(holder)
                turn.set_result(None)

    def _leave_line(self, queue: str, turn: Future[None]) -> None:
        del self._waiters[queue][turn]
        if not self._waiters[queue]:
            del self._waiters[queue]
