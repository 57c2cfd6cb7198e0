"""Connections on demand. One pool serves threads and any number of event loops.

Unlike psycopg_pool it has no threads, so a process may fork at any time.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from functools import cached_property, partial

from iii_pgqueue.db.call import Call
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.sync_async import Await, Blocking, Op, StallsLoop

_IDLE_SECONDS = 10.0
_CHECK_SECONDS = 0.05


class Pool:
    def __init__(
        self,
        url: str,
        limit: int = 10,
        timeout: float | None = None,
        keep: int = 0,
        retried: bool = False,
    ) -> None:
        """`keep` connections stay open however long they are idle. If a failed first statement is
        `retried`, one that was used a moment ago is handed out without a system call to check it.
        """
        self._trusted_for = _CHECK_SECONDS if retried else 0.0
        self._keep = keep
        self._keeps_idle = True
        self.url = url
        self.limit = limit
        self.timeout = timeout
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: deque[Connection] = deque()
        self._waiters: deque[Future[Connection | None]] = deque()
        self._in_use = 0
        self._checked_at = 0.0

    @cached_property
    def for_streams(self) -> Pool:
        """Held while a user's iterable runs, which may itself need one of this pool's."""
        return Pool(self.url, self.limit, self.timeout)

    def call(self, call: Call) -> Op[str | None]:
        """Run a call, which commits by itself."""
        connection = yield from self.acquire()
        try:
            return (yield from connection.call(call, self.timeout))
        finally:
            self.release(connection)

    def acquire(self, connect_timeout: int = 10) -> Op[Connection]:
        # Those who would give a connection back may be tasks of the loop that we'd stall.
        overdraw = self._in_use >= self.limit and (yield StallsLoop())
        with self._lock:
            connection = turn = None
            if self._in_use < self.limit or overdraw:
                self._in_use += 1
                connection = self._idle.pop() if self._idle else None
            else:
                turn = Future[Connection | None]()
                self._waiters.append(turn)
        if turn is not None:
            try:
                connection = yield Await(turn)
            except BaseException:
                if not turn.cancel():
                    self.release(turn.result())
                raise
        if connection is not None and (
            time.monotonic() < connection.idle_since + self._trusted_for or not connection.hung_up()
        ):
            return connection
        try:
            fresh: Connection = yield Blocking(partial(Connection, self.url, connect_timeout))
        except BaseException:
            self.release(None)
            raise
        return fresh

    def keep_one_open(self) -> Op[None]:
        """Make sure that a connection is open, as of the last few milliseconds."""
        if time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self.release((yield from self.acquire()))
            self._checked_at = time.monotonic()

    def release(self, connection: Connection | None) -> None:
        if connection is not None and not connection.idle:
            connection.close()
            connection = None
        now = time.monotonic()
        with self._lock:
            while self._waiters:
                turn = self._waiters.popleft()
                if turn.set_running_or_notify_cancel():
                    turn.set_result(connection)
                    return
            self._in_use -= 1
            if connection is not None:
                connection.idle_since = now
                self._idle.append(connection)
            stale = len(self._idle) > 1 and self._idle[0].idle_since <= now - _IDLE_SECONDS
        if not self._keeps_idle:
            self.close()
        elif stale:
            self.trim(keep=1)

    def trim(self, keep: int | None = None, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Close the connections that a burst has left unused."""
        keep = self._keep if keep is None else keep
        limit = time.monotonic() - idle_seconds
        with self._lock:
            while len(self._idle) > keep and self._idle[0].idle_since <= limit:
                self._idle.popleft().close()

    def close(self) -> None:
        """Close what is idle. The pool stays usable."""
        self.trim(keep=0, idle_seconds=0)
        if "for_streams" in vars(self):
            self.for_streams.close()

    def close_for_good(self) -> None:
        """Also close those that are in use, as they are given back."""
        self._keeps_idle = False
        self.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _forget_parents_connections() -> None:
    # psycopg does not close a handle that another process made, so the parent's stay usable.
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_forget_parents_connections)
