"""What an error means for its attempt, and how it is written down."""

from __future__ import annotations

import logging
import random
import traceback

from iii_pgqueue import codec, sync_async
from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.attempt.recorded_errors import summarize
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.db.call import sqlstate_of
from iii_pgqueue.db.effects import describe
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, InvalidInput, Reject, Snooze

_DETAIL_LENGTH = 20_000
log = logging.getLogger("iii_pgqueue.worker")
_REVOKED = {"timed_out": "timed out", "cancelled": "cancelled while running"}
_DISK_FULL = "53100"
_MOST_NAMED = 10


def sole_error(error: BaseException) -> BaseException:
    """The one error in a group, as from a TaskGroup."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def failure_of(attempt: Attempt, error: BaseException) -> Failure:
    error = sole_error(error)
    if attempt.revoked is not None and (outcome := attempt.revoked.outcome) in _REVOKED:
        return Failure(outcome, _REVOKED[outcome], _detail(error))
    if attempt.revoked is not None:
        cause = attempt.revoked.cause or "the worker gave the job up"
        return Failure("released", cause, seconds=random.uniform(0.05, 0.25))
    if isinstance(error, Snooze):
        try:
            seconds = codec.seconds(error.seconds, "a snooze")
        except InvalidInput as invalid:
            return failure_of(attempt, invalid.with_traceback(error.__traceback__))
        return Failure(
            "snoozed",
            seconds=seconds,
            whole_queue=bool(error.whole_queue),
            whole_group=bool(error.whole_group),
        )
    summary, transaction = (
        summarize(error, named=not isinstance(error, Reject)),
        attempt.transaction,
    )
    if isinstance(error, DatabaseUnavailable) or (transaction and transaction.broken):
        return Failure("interrupted", summary, _detail(error), 0.1)
    if transaction and _DISK_FULL in map(sqlstate_of, causes(error)):
        return Failure("released", summary, _detail(error), random.uniform(1, 3))

    undone = _rolled_back(attempt)
    detail = f"Rolled back: {undone}.\n{_detail(error)}" if undone else _detail(error)
    hopeless = isinstance(error, Reject) or (isinstance(error, IIIError) and not error.retryable)
    if hopeless or attempt.not_retried:
        return Failure("rejected", summary, detail, rolled_back=undone)
    return Failure("failed", summary, detail, retry_in=_backoff(attempt, error), rolled_back=undone)


def _rolled_back(attempt: Attempt) -> str | None:
    """Code that was written for iii expects these to outlive its failure."""
    words = list(dict.fromkeys([*attempt.sent, *describe(attempt.effects, _MOST_NAMED)]))
    more = " and more" if len(words) >= _MOST_NAMED else ""
    return codec.storable(", ".join(words[:_MOST_NAMED]) + more, 2000) or None


def _backoff(attempt: Attempt, error: BaseException) -> float | None:
    if not callable(backoff := attempt.handler.backoff):
        return None
    try:
        return codec.seconds(backoff(int(attempt.claimed.attempt), error), "its result")
    except Exception:
        message = "the function's backoff failed, so the queue's is used"
        log.exception(message, extra=job_fields(attempt))
        return None


def causes(error: BaseException) -> list[BaseException]:
    """The error, and every other that it wraps."""
    found = [error]
    for each in found:
        inner = [each.__cause__, each.__context__]
        inner += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [other for other in inner if other is not None and other not in found]
    return found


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
        return summarize(error)
    return codec.storable(text, _DETAIL_LENGTH)
