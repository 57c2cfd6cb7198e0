"""Timeouts and cancellation. Looking for them never waits for the database.

Threads: the "exchange" thread holds and releases attempts, the main one watches their deadlines,
and the "watchdog" thread tells the database what was revoked.
"""

from __future__ import annotations

import math
import mmap
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.db import attempts as db_attempts
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import Service, ThrottledLog, new_queue
from iii_pgqueue.worker.status import SharedStatus

STUCK_SECONDS = 5.0
"""How long a handler may go on after it was revoked."""
_CANCEL_POLL = 1.0
_deadline_of = attrgetter("deadline")


class Deadline:
    """A process's earliest timeout, in memory that its supervisor shares.

    A handler that never lets go of the GIL stops the watchdog too, so the supervisor must act.
    """

    SIZE = 16 + SharedStatus.SIZE

    def __init__(self, file: int = -1) -> None:
        """`file` is the descriptor of one of `SIZE` bytes, which unlike memory survives an exec."""
        self._memory = mmap.mmap(file, self.SIZE)
        self.status = SharedStatus(memoryview(self._memory)[16:])
        self.set(math.inf)

    def get(self) -> float:
        return float(struct.unpack_from("d", self._memory)[0])

    def set(self, moment: float) -> None:
        self._memory[:8] = struct.pack("d", moment)

    @property
    def alone(self) -> bool:
        """Whether the process holds one attempt only, so that the timeout must be that one's."""
        return bool(self._memory[8])

    @alone.setter
    def alone(self, value: bool) -> None:
        self._memory[8] = value


class Watchdog:
    def __init__(self, context: WorkerContext, deadline: Deadline) -> None:
        self.held: set[Attempt] = set()
        """Every attempt whose end the database has yet to confirm."""
        self._context = context
        self._deadline = deadline
        self.status = deadline.status
        self._lock = threading.Lock()
        self._alarm: SimpleQueue[None] = new_queue()
        self._revoked: deque[Attempt] = deque()
        self._seen: set[Attempt] = set()
        self._urgent = False
        self._error_log = ThrottledLog("could not revoke an attempt")
        self.service = Service("watchdog", self._tell_database)

    def hold(self, attempts: list[Attempt]) -> None:
        earliest = min(map(_deadline_of, attempts))
        with self._lock:
            self.held.update(attempts)
            self._deadline.alone = len(self.held) == 1
            if earliest < self._deadline.get():
                self._deadline.set(earliest)
                if earliest < time.monotonic() + 1:
                    self.alarm()

    def release(self, attempts: list[Attempt]) -> None:
        """Forget attempts whose end is committed."""
        with self._lock:
            self.held.difference_update(attempts)
            self._deadline.alone = len(self.held) == 1
            # Left as it is, a finished job's timeout could get a handler with the GIL killed.
            if attempts and min(map(_deadline_of, attempts)) <= self._deadline.get():
                earliest = min(map(_deadline_of, self.held), default=math.inf)
                self._deadline.set(max(earliest, self._deadline.get()))

    def alarm(self) -> None:
        """End `watch`'s wait. Safe in a signal handler."""
        self._alarm.put(None)

    def watch(self, limit: float) -> Attempt | None:
        """Wait up to `limit` seconds, revoke what is overdue, and return one that won't stop."""
        with suppress(Empty):
            self._alarm.get(timeout=max(min(limit, self._deadline.get() - time.monotonic()), 0))
        stuck, now, earliest = None, time.monotonic(), math.inf
        with self._lock:
            for attempt in list(self.held):
                if attempt.state != "running":
                    continue
                if attempt.revoked is None and now >= attempt.deadline:
                    self._revoke(attempt, "timed_out")
                if attempt.revoked is None:
                    earliest = min(earliest, attempt.deadline)
                else:
                    stuck = attempt if _is_stuck(attempt) else stuck
                    # It may yet take the GIL for good, so the supervisor must go on watching.
                    earliest = min(earliest, now + 1)
            self._deadline.set(earliest)
        return stuck

    def only_stuck_remain(self) -> bool:
        return all(map(_is_stuck, list(self.held)))

    def revoke_all(self) -> None:
        for attempt in list(self.held):
            attempt.revoke("released")

    def check_cancels(self) -> None:
        self._urgent = True
        self.service.wake()

    def _revoke(self, attempt: Attempt, outcome: str) -> None:
        attempt.revoke(outcome)
        if attempt.revoked is not None and attempt.revoked.outcome == outcome:
            self._revoked.append(attempt)
            self.service.wake()

    def _tell_database(self) -> float:
        self._find_cancelled()
        for _ in range(len(self._revoked)):
            attempt = self._revoked[0]
            assert attempt.revoked is not None
            try:
                run(db_attempts.revoke(self._context, attempt.attempt_id, attempt.revoked.outcome))
            except DatabaseUnavailable:
                raise
            except IIIError as error:
                # Such as a lock on this job's row. The others must not wait behind it.
                self._error_log.add(error)
                if attempt in self.held:
                    self._revoked.append(attempt)
            self._revoked.popleft()
        return _CANCEL_POLL

    def _find_cancelled(self) -> None:
        """Ask when told to, and, in case that word is lost, about attempts that run long."""
        urgent, self._urgent = self._urgent, False
        running = {
            each for each in list(self.held) if each.state == "running" and each.revoked is None
        }
        asked = {each.id: each for each in (running if urgent else running & self._seen)}
        self._seen = running
        if asked:
            worker = next(iter(asked.values())).claim.worker
            for receipt in run(db_attempts.cancelled_among(self._context, worker, asked)):
                self._revoke(asked[receipt], "cancelled")


def _is_stuck(attempt: Attempt) -> bool:
    if attempt.state != "running" or attempt.revoked is None:
        return False
    return time.monotonic() > attempt.revoked.at + STUCK_SECONDS
