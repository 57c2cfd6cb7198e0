"""What an error means for its attempt, and how it is written down."""

from __future__ import annotations

import random
import traceback

from iii_pgqueue import codec, sync_async
from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.db.call import DEADLOCK, LOCK_TIMEOUT, sqlstate_of
from iii_pgqueue.errors import DatabaseUnavailable, InvalidInput, Reject, Snooze

_SUMMARY_LENGTH = 2_000
_DETAIL_LENGTH = 20_000
_REVOKED = {"timed_out": "timed out", "cancelled": "cancelled while running"}
_STALLED = "a plain call in an `async def` can't wait for a lock, as its `_async` twin would"


def failure_of(attempt: Attempt, error: BaseException) -> Failure:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]  # as from a TaskGroup
    if attempt.revoked is not None and (outcome := attempt.revoked.outcome) in _REVOKED:
        return Failure(outcome, _REVOKED[outcome], _detail(error))
    if attempt.revoked is not None:
        return Failure("released", seconds=random.uniform(0.05, 0.25))
    if isinstance(error, Snooze):
        try:
            seconds = codec.seconds(error.seconds, "a snooze")
        except InvalidInput as invalid:
            return failure_of(attempt, invalid.with_traceback(error.__traceback__))
        return Failure("snoozed", seconds=seconds, whole_queue=bool(error.whole_queue))
    if isinstance(error, Reject):
        return Failure("rejected", _summary(error, kind=False), _detail(error))

    transaction = attempt.transaction
    sqlstates = set(map(sqlstate_of, _causes(error))) if transaction else ()
    if DEADLOCK in sqlstates:
        return Failure("released", seconds=random.uniform(0.01, 0.1))
    if LOCK_TIMEOUT in sqlstates and transaction and transaction.stalls_loop:
        return Failure("released", _STALLED, seconds=random.uniform(0.05, 0.5))
    if isinstance(error, DatabaseUnavailable) or (transaction and transaction.broken):
        return Failure("interrupted", _summary(error), _detail(error), 0.1)
    return Failure("failed", _summary(error), _detail(error))


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and every other that it wraps."""
    found = [error]
    for each in found:
        inner = [each.__cause__, each.__context__]
        inner += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [other for other in inner if other is not None and other not in found]
    return found


def _summary(error: BaseException, kind: bool = True) -> str:
    try:
        text = str(error.reason if isinstance(error, Reject) else error)
    except Exception:
        text = "<its __str__ raised>"
    if kind:
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return codec.storable(text, _SUMMARY_LENGTH)


def _detail(error: BaseException) -> str:
    # Our own frames above the handler's, and those that only drive an operation, are noise.
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("iii_pgqueue."):
        frames = frames.tb_next
    try:
        report = traceback.TracebackException(type(error), error, frames, compact=True)
        report.stack[:] = [frame for frame in report.stack if frame.filename != sync_async.__file__]
        text = "".join(report.format())
    except Exception:
        return _summary(error)
    return codec.storable(text, _DETAIL_LENGTH)
