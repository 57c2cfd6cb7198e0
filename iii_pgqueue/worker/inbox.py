"""What has queued up for a thread that sends it to the database in batches.

Threads: one takes and waits. Any other, or a signal handler, may `put`.
"""

from __future__ import annotations

import math
import time
from collections import deque
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from iii_pgqueue.worker.service import new_queue

T = TypeVar("T")

LONGEST_LINGER = 0.003
# From about this many items on, a round trip's cost is mostly theirs, and no longer its own.
_FULL_BATCH = 32
_SHARE_OF_ROUND_TRIP = 0.5
_MOST_SKIPS = 64


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.round_trip = 0.0
        """How long the last batch took."""
        self._wake_ups: SimpleQueue[None] = new_queue()
        self._wake_at = math.inf
        self._skips = self._next_skips = 0

    def put(self, item: T) -> None:
        self.items.append(item)
        # Waking the thread for each item would cost more than a short job does.
        if len(self.items) >= self._wake_at:
            self._wake_at = math.inf
            self._wake_ups.put(None)

    def wait(self, count: int, seconds: float) -> bool:
        """Until it holds `count` items. Returns whether it does."""
        until = time.monotonic() + seconds
        try:
            self._wake_at = count
            while len(self.items) < count:
                self._wake_ups.get(timeout=max(until - time.monotonic(), 0))
                self._wake_at = count
        except Empty:
            pass
        self._wake_at = math.inf
        return len(self.items) >= count

    def fill_batch(self, taken: int, expected: int) -> None:
        """Wait briefly for a batch to reach its `expected` size, unless that has been in vain.

        Short jobs that have once been split over two batches stay so, each half running while the
        other is in the database. That doubles the round trips, and waiting joins them again.
        """
        had, expected = taken + len(self.items), min(expected, _FULL_BATCH)
        if had >= expected:
            return
        if self._skips:
            self._skips -= 1
            return
        seconds = min(self.round_trip * _SHARE_OF_ROUND_TRIP, LONGEST_LINGER)
        if self.wait(expected - taken, seconds) or taken + len(self.items) >= 2 * had:
            self._next_skips = 0
        else:
            self._skips = self._next_skips
            self._next_skips = min(2 * self._next_skips + 1, _MOST_SKIPS)
