"""Wake-ups. They only shorten waits: polling alone is correct.

A producer sends NOTIFY only while a sleeping worker holds the queue's bell (see `iii._ring`).
"""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psycopg

from iii_pgqueue.codec import decode, dumps
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.steps import run
from iii_pgqueue.store.call import Call
from iii_pgqueue.store.link import Link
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
        self._link: Link | None = None
        self._pooled = False
        self._poke, self._poked = socket.socketpair()
        self._poke.setblocking(False)
        self.service = Service("listener", self._turn)

    def update(self, worker: str, hungry: Iterable[str], blocked: Iterable[str]) -> None:
        """Say which queues lack only jobs, and which lack slots."""
        wanted, self._blocked = frozenset(hungry), frozenset(blocked)
        if (wanted, worker) != (self._wanted, self._worker):
            self._wanted, self._worker = wanted, worker
            self._interrupt()

    def close(self) -> None:
        self.service.close()
        self._interrupt()
        self.service.join(0.5)
        self._poke.close()
        self._poked.close()
        self._link = None

    def _interrupt(self) -> None:
        with suppress(OSError):
            self._poke.send(b".")

    def _turn(self) -> float:
        if self._pooled:
            for queue in self._wanted | self._blocked:
                self._nudge(queue)
            return _POOLED_POLL
        try:
            self._link = link = self._link or self._connect()
            if link.pooled:
                # LISTEN and session locks would stay behind on a connection that others share.
                self._pooled, self._link = True, None
            else:
                self._ring_check(link)
                self._listen(link)
        except (DatabaseUnavailable, psycopg.Error) as error:
            self._link = None
            raise DatabaseUnavailable(str(error)) from None
        return 0

    def _connect(self) -> Link:
        self._holders, self._listening_for = {}, "nobody"
        return Link(self._url, connect_timeout=3)

    def _ring_check(self, link: Link) -> None:
        """Hold, or try for, the bells that we want, and no others."""
        worker, wanted, holders, now = self._worker, self._wanted, self._holders, time.monotonic()
        if worker != self._listening_for:
            channels = ["iii", "iii_bells", f"iii_{worker}"]
            run(link.batch(["unlisten *", *(f"listen {name}" for name in channels)], _TIMEOUT))
            self._listening_for = worker
            self._nudge(EVERYTHING)
        if spare := [q for q in holders.keys() - wanted if holders.pop(q) == "us"]:
            run(link.call(Call("_drop_bells", dumps(spare)), _TIMEOUT))

        overdue = now >= self._check_at
        missing = [q for q in wanted if q not in holders or (overdue and holders[q] != "us")]
        # Even with none missing, the call shows that the connection is alive.
        if missing or overdue:
            answer = decode(run(link.call(Call("_take_bells", dumps(missing)), _TIMEOUT))) or {}
            for queue, holder in answer.items():
                # A job may have come while nobody had the bell.
                if holder != "peer" or holders.get(queue) != "peer":
                    self._nudge(queue)
                holders[queue] = holder
            pause = _PRODUCER_POLL if "producer" in holders.values() else _CHECK_SECONDS
            self._check_at = now + pause if overdue else min(self._check_at, now + pause)

    def _listen(self, link: Link) -> None:
        if self._pass_on(link):
            return
        waiting = select.poll()
        waiting.register(link.pgconn.socket, select.POLLIN)
        waiting.register(self._poked, select.POLLIN)
        for fd, _ in waiting.poll(max(self._check_at - time.monotonic(), 0) * 1000):
            if fd == self._poked.fileno():
                self._poked.recv(4096)
            else:
                link.pgconn.consume_input()
                self._pass_on(link)

    def _pass_on(self, link: Link) -> bool:
        heard = False
        while notice := link.pgconn.notifies():
            queue, heard = notice.extra.decode(), True
            if notice.relname != b"iii_bells":
                self._nudge(queue)
            elif self._holders.get(queue) == "peer":
                del self._holders[queue]
        return heard
