"""Ends attempts one at a time, when the exchange that carried them failed as a whole.

One job's locked key or lost claim must not stall or fail the others. If the database refuses an
outcome for what it holds, a plainer one is recorded. Any other error is waited out, so that the
handler does not run again, and meanwhile the job is reported as stalled.

Threads: the "exchange" thread adds attempts, the "fallback" thread ends them, and the "monitor"
thread reads their stalls.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.attempt.registry import report_death
from iii_pgqueue.db import attempts, stalls
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.db.call import LOCK_FAILURES, Executor, is_setup_fault, is_transient, sqlstate_of
from iii_pgqueue.db.stalls import LockWait
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, Revoked
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import Service, one_line
from iii_pgqueue.worker.status import Stall, lock_stall

# The wait for a lock doubles from 2 ms up to this.
_LONGEST_LOCK_WAIT_MS = 100
_LOOK_SECONDS = 1.0
_UNRECORDABLE = "its outcome could not be recorded"

log = logging.getLogger("iii_pgqueue.worker")


@dataclass(slots=True)
class _Pending:
    attempt: Attempt
    since: float
    tries: int = 0
    error: Exception | None = None
    lock: LockWait | None = None
    looked_at: float = 0.0

    def stall(self) -> Stall:
        if self.error is not None and sqlstate_of(self.error) not in LOCK_FAILURES:
            reason = f"waiting for its outcome to be recorded: {one_line(self.error)}"
            return Stall("recording", reason, self.since)
        wait = self.lock or LockWait("another transaction", None, None)
        return lock_stall(wait, self.since, ", to record its outcome,")


class FallbackCompleter:
    def __init__(self, context: WorkerContext, done: Callable[[Attempt], object]) -> None:
        self._context = context
        self._done = done
        self._lock = threading.Lock()
        self._order = itertools.count()
        self._pending: dict[Attempt, _Pending] = {}
        self._heap: list[tuple[float, int, _Pending]] = []  # due, order, attempt
        self.service = Service("fallback", self._run_once)

    def add(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            self._push(0.0, _Pending(attempt, time.monotonic()))
        self.service.wake()

    def stalls(self) -> dict[Attempt, Stall]:
        with self._lock:
            return {attempt: pending.stall() for attempt, pending in self._pending.items()}

    def _push(self, due: float, pending: _Pending) -> None:
        with self._lock:
            self._pending[pending.attempt] = pending
            heapq.heappush(self._heap, (due, next(self._order), pending))

    def _run_once(self) -> float | None:
        with self._lock:
            if not self._heap:
                return None
            if (wait := self._heap[0][0] - time.monotonic()) > 0:
                return wait
            pending = heapq.heappop(self._heap)[2]
        try:
            _record(pending.attempt, self._recording(pending))
        except Exception as error:
            pending.error, pending.tries = error, pending.tries + 1
            locked = sqlstate_of(error) in LOCK_FAILURES
            pause = min(pending.tries / 100, 0.2) if locked else min(pending.tries / 10, 1)
            self._push(time.monotonic() + pause, pending)
            if isinstance(error, DatabaseUnavailable):  # so would the others be
                for other in list(self._pending.values()):
                    other.error = error
                raise
        else:
            with self._lock:
                del self._pending[pending.attempt]
            pending.attempt.state = "recorded"
            self._done(pending.attempt)
        return 0

    def _recording(self, pending: _Pending) -> Executor:
        # However many wait for a lock, each has its turn about once a second.
        longest = max(min(_LONGEST_LOCK_WAIT_MS, 1000 // len(self._pending)), 2)
        lock_timeout_ms, now = min(2 << min(pending.tries, 10), longest), time.monotonic()
        look = sqlstate_of(pending.error) in LOCK_FAILURES
        look = look and now > max(pending.since, pending.looked_at) + _LOOK_SECONDS
        if look:
            pending.looked_at, lock_timeout_ms = now, max(lock_timeout_ms, 30)

        def meanwhile() -> None:
            if look:
                pending.lock = self._lock_wait(pending.attempt) or pending.lock

        pool, attempt_id = self._context.pool, pending.attempt.attempt_id
        return stalls.Recording(pool, attempt_id, lock_timeout_ms, meanwhile)

    def _lock_wait(self, attempt: Attempt) -> LockWait | None:
        time.sleep(0.005)  # for the server to reach the lock
        # Not the worker's own pool: we hold one of its connections, and must not wait for another.
        pool, worker = self._context.transactions, attempt.claim.worker
        with suppress(IIIError):  # the stall is reported all the same
            return run(stalls.lock_waits(pool, worker, [attempt.id])).get(attempt.id)
        return None


def _record(attempt: Attempt, target: Executor) -> None:
    """Raises if it must be tried again."""
    if attempt.commits_effects:
        try:
            run(target.call(attempt.ending_call()))
        except Revoked:
            # The database knows why, and it may be that this very result has committed.
            attempt.failure = Failure("released", "the attempt had lost its claim")
        except Exception as error:
            if is_transient(error) or is_setup_fault(error):
                raise
            attempt.failure = failure_of(attempt, error)
        else:
            return None
    failure = attempt.failure
    assert failure is not None
    while True:
        try:
            fate = run(attempts.end(target, attempt.attempt_id, failure))
        except Exception as error:
            if is_transient(error) or is_setup_fault(error):
                raise
            if (plainer := _plainer(failure, error)) is None:
                raise
            failure = plainer
        else:
            attempt.failure = failure
            return log_failure(attempt, fate)


def _plainer(failure: Failure, error: Exception) -> Failure | None:
    """What to record in place of a failure that the database refused, if anything is left."""
    summary, detail = _ascii(failure.summary), _ascii(failure.detail)
    if (summary, detail) != (failure.summary, failure.detail):
        return failure._replace(summary=summary, detail=detail)
    if (summary or "").startswith(_UNRECORDABLE):
        return None
    final = failure.outcome in ("rejected", "cancelled", "timed_out")
    summary = f"{_UNRECORDABLE} ({one_line(error)[:500]}): {summary or failure.outcome}"
    return Failure(failure.outcome if final else "failed", _ascii(summary))


def _ascii(text: str | None) -> str | None:
    """Text that a database of any encoding takes."""
    return text and text.encode("ascii", "backslashreplace").decode()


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
        undone = f"; rolled back {failure.rolled_back}" if failure.rolled_back else ""
        message, extra = (
            f"{failure.summary}; {sequel}{undone}",
            job_fields(attempt) | {"fate": fate},
        )
        record = log.makeRecord(log.name, level, __file__, 0, message, (), None, extra=extra)
        # The stored traceback, not the error: its text is escaped and capped.
        record.exc_text = failure.detail.rstrip() if failure.detail else None
        log.handle(record)
