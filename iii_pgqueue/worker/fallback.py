"""Ends attempts one at a time, when the exchange that carried them failed as a whole.

One job's locked key or lost claim must not stall or fail the others.

Threads: the "exchange" thread adds attempts, and the "fallback" thread ends them.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.attempt.registry import report_death
from iii_pgqueue.db import attempts
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.db.call import LOCK_FAILURES, sqlstate_of
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, Revoked, SchemaError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.service import Service

# The wait for a lock doubles from 2 ms up to this.
_LONGEST_LOCK_WAIT_MS = 100

log = logging.getLogger("iii_pgqueue.worker")


class FallbackCompleter:
    def __init__(self, done: Callable[[Attempt], object]) -> None:
        self._done = done
        self._lock = threading.Lock()
        self._order = itertools.count()
        self._heap: list[tuple[float, int, int, Attempt]] = []  # due, order, tries, attempt
        self.service = Service("fallback", self._run_once)

    def add(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            self._push(0.0, 0, attempt)
        self.service.wake()

    def _push(self, due: float, tries: int, attempt: Attempt) -> None:
        with self._lock:
            heapq.heappush(self._heap, (due, next(self._order), tries, attempt))

    def _run_once(self) -> float | None:
        with self._lock:
            if not self._heap:
                return None
            if (wait := self._heap[0][0] - time.monotonic()) > 0:
                return wait
            _, _, tries, attempt = heapq.heappop(self._heap)
        try:
            _record(attempt, min(2 << min(tries, 10), _LONGEST_LOCK_WAIT_MS))
        except Exception as error:
            self._push(time.monotonic() + min(tries / 100, 0.2), tries + 1, attempt)
            if sqlstate_of(error) not in LOCK_FAILURES:
                raise
        else:
            attempt.state = "recorded"
            self._done(attempt)
        return 0


def _record(attempt: Attempt, lock_timeout_ms: int) -> None:
    context = attempt.context
    if attempt.failure is None:
        try:
            run(context.call(attempt.complete_call(lock_timeout_ms)))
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
    fate = run(attempts.end(context, attempt.attempt_id, attempt.failure))
    log_failure(attempt, fate)


def log_failure(attempt: Attempt, fate: str | None) -> None:
    failure = attempt.failure
    if failure is None or failure.summary is None or fate == "gone":
        return
    if fate == "dead":
        report_death(attempt)
    level, sequel = {
        "dead": (logging.ERROR, "moved to the dead letters"),
        "cancelled": (logging.INFO, "it won't run again"),
    }.get(fate or "", (logging.WARNING, "it will run again"))
    if log.isEnabledFor(level):
        message, extra = f"{failure.summary}; {sequel}", job_fields(attempt) | {"fate": fate}
        record = log.makeRecord(log.name, level, __file__, 0, message, (), None, extra=extra)
        # The stored traceback, not the error: its text is escaped and capped.
        record.exc_text = failure.detail.rstrip() if failure.detail else None
        log.handle(record)
