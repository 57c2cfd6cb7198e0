"""Shares readings among those who poll, so that watching the queues does not slow them."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

# A reading is kept this many times longer than it took, so polling it costs 2% of a connection.
_REST = 50
_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 120.0
_ENTRIES = 64


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    began: float = -math.inf
    expires: float = -math.inf
    took: float = 0.1


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def get(self, key: Hashable, read: Callable[[], T], fresh: bool = False) -> tuple[T, float]:
        """A reading and its age in seconds. A `fresh` one began after this call did."""
        asked = time.monotonic()
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            if len(self._entries) > _ENTRIES:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.began < asked and (fresh or entry.expires <= asked):
                began = time.monotonic()
                entry.value, entry.began = read(), began
                now = time.monotonic()
                # One slow reading may have met an outage. It is costly only if the last was too.
                cost, entry.took = min(entry.took, now - began), now - began
                entry.expires = now + min(max(cost * _REST, _SHORTEST_SECONDS), _LONGEST_SECONDS)
            return entry.value, time.monotonic() - entry.began
