"""Wake-ups. They only shorten waits: polling alone is correct.

A producer sends NOTIFY only while an idle worker holds the queue's wake-up lock.

Threads: the "listener" thread owns the connection. The "exchange" thread calls `update`.
"""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psycopg

from iii_pgqueue.db import wakeups
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.service import Service

EVERYTHING = ""

_POOLED_POLL = 0.05
_PRODUCER_POLL = 0.02
_CHECK_SECONDS = 2.0
_TIMEOUT = 5.0


class Listener:
    def __init__(self, url: str, nudge: Callable[[str], None]) -> None:
        """`nudge` gets the name of a queue to look at, or `EVERYTHING`."""
        self._url = url
        self._nudge = nudge
        self._worker = self._listening_for = ""
        self._wanted: frozenset[str] = frozenset()
        self._blocked: frozenset[str] = frozenset()
        self._holders: dict[str, str] = {}  # queue: us, peer or producer
        self._check_at = 0.0
        self._connection: Connection | None = None
        self._pooled = False
        self._poke, self._poked = socket.socketpair()
        self._poke.setblocking(False)
        self.service = Service("listener", self._run_once)

    def update(self, worker: str, idle: Iterable[str], blocked: Iterable[str]) -> None:
        """Say which queues lack only jobs, and which lack slots."""
        wanted, self._blocked = frozenset(idle), frozenset(blocked)
        if (wanted, worker) != (self._wanted, self._worker):
            self._wanted, self._worker = wanted, worker
            self._interrupt()

    def close(self) -> None:
        self.service.close()
        self._interrupt()
        self.service.join(0.5)
        self._poke.close()
        self._poked.close()
        self._connection = None

    def _interrupt(self) -> None:
        with suppress(OSError):
            self._poke.send(b".")

    def _run_once(self) -> float:
        if self._pooled:
            for queue in self._wanted | self._blocked:
                self._nudge(queue)
            return _POOLED_POLL
        try:
            self._connection = connection = self._connection or self._connect()
            if connection.pooled:
                # LISTEN and session locks would stay behind on a connection that others share.
                self._pooled, self._connection = True, None
            else:
                self._update_locks(connection)
                self._listen(connection)
        except (DatabaseUnavailable, psycopg.Error) as error:
            self._connection = None
            raise DatabaseUnavailable(str(error)) from None
        return 0

    def _connect(self) -> Connection:
        self._holders, self._listening_for = {}, "nobody"
        return Connection(self._url, connect_timeout=3, timeout=_TIMEOUT)

    def _update_locks(self, connection: Connection) -> None:
        """Hold, or try for, the wake-up locks that we want, and no others."""
        worker, wanted, holders, now = self._worker, self._wanted, self._holders, time.monotonic()
        if worker != self._listening_for:
            run(wakeups.listen(connection, worker))
            self._listening_for = worker
            self._nudge(EVERYTHING)
        if spare := [q for q in holders.keys() - wanted if holders.pop(q) == "us"]:
            run(wakeups.release_locks(connection, spare))

        overdue = now >= self._check_at
        missing = [q for q in wanted if q not in holders or (overdue and holders[q] != "us")]
        # Even with none missing, the call shows that the connection is alive.
        if missing or overdue:
            answer = run(wakeups.take_locks(connection, missing))
            for queue, holder in answer.items():
                # A job may have come while nobody held the lock.
                if holder != "peer" or holders.get(queue) != "peer":
                    self._nudge(queue)
                holders[queue] = holder
            pause = _PRODUCER_POLL if "producer" in holders.values() else _CHECK_SECONDS
            self._check_at = now + pause if overdue else min(self._check_at, now + pause)

    def _listen(self, connection: Connection) -> None:
        if self._pass_on(connection):
            return
        waiting = select.poll()
        waiting.register(connection.pgconn.socket, select.POLLIN)
        waiting.register(self._poked, select.POLLIN)
        for fd, _ in waiting.poll(max(self._check_at - time.monotonic(), 0) * 1000):
            if fd == self._poked.fileno():
                self._poked.recv(4096)
            else:
                connection.pgconn.consume_input()
                self._pass_on(connection)

    def _pass_on(self, connection: Connection) -> bool:
        heard = False
        for queue, lock_released in wakeups.notices(connection):
            heard = True
            if not lock_released:
                self._nudge(queue)
            elif self._holders.get(queue) == "peer":
                del self._holders[queue]
        return heard
