"""Ends attempts one at a time, when their batch failed as a whole.

One job's locked key or lost claim must not stall or fail the others.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable

from iii_pgqueue.attempt import Attempt, Failure
from iii_pgqueue.attempt.perform import failure_of
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, Revoked, SchemaError
from iii_pgqueue.logger import job_fields
from iii_pgqueue.steps import run
from iii_pgqueue.store.call import LOCK_FAILURES, Call, sqlstate_of
from iii_pgqueue.worker.service import Service

# The wait for a lock doubles from 2 ms up to this.
_MAX_PATIENCE_MS = 100

log = logging.getLogger("iii_pgqueue.worker")


class Stragglers:
    def __init__(self, done: Callable[[Attempt], object]) -> None:
        self._done = done
        self._lock = threading.Lock()
        self._order = itertools.count()
        self._heap: list[tuple[float, int, int, Attempt]] = []  # due, order, tries, attempt
        self.service = Service("stragglers", self._turn)

    def add(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            self._push(0.0, 0, attempt)
        self.service.wake()

    def _push(self, due: float, tries: int, attempt: Attempt) -> None:
        with self._lock:
            heapq.heappush(self._heap, (due, next(self._order), tries, attempt))

    def _turn(self) -> float | None:
        with self._lock:
            if not self._heap:
                return None
            if (wait := self._heap[0][0] - time.monotonic()) > 0:
                return wait
            _, _, tries, attempt = heapq.heappop(self._heap)
        try:
            _settle(attempt, min(2 << min(tries, 10), _MAX_PATIENCE_MS))
        except Exception as error:
            self._push(time.monotonic() + min(tries / 100, 0.2), tries + 1, attempt)
            if sqlstate_of(error) not in LOCK_FAILURES:
                raise
        else:
            attempt.settled = True
            self._done(attempt)
        return 0


def _settle(attempt: Attempt, patience_ms: int) -> None:
    desk = attempt.desk
    if attempt.failure is None:
        try:
            run(desk.call(attempt.finish_call(patience_ms)))
        except (DatabaseUnavailable, SchemaError):
            raise
        except Revoked:
            # The database knows why, and it may be that this very result has committed.
            attempt.failure = Failure("released")
        except IIIError as error:
            if sqlstate_of(error) in LOCK_FAILURES:
                raise
            attempt.failure = failure_of(attempt, error)
        else:
            return
    arguments = attempt.failure_arguments(attempt.failure)
    fate = run(desk.call(Call("_fail", attempt.claim.worker, desk.worker_name, *arguments)))
    log_failure(attempt, fate)


def log_failure(attempt: Attempt, fate: str | None) -> None:
    failure = attempt.failure
    if failure is None or failure.summary is None or fate == "gone":
        return
    level, sequel = {
        "dead": (logging.ERROR, "moved to the dead letters"),
        "cancelled": (logging.INFO, "it won't run again"),
    }.get(fate or "", (logging.WARNING, "it will run again"))
    if log.isEnabledFor(level):
        message, extra = f"{failure.summary}; {sequel}", job_fields(attempt)
        record = log.makeRecord(log.name, level, __file__, 0, message, (), None, extra=extra)
        # The stored traceback, not the error: its text is escaped and capped.
        record.exc_text = failure.detail.rstrip() if failure.detail else None
        log.handle(record)
