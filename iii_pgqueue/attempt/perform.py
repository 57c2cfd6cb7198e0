"""Runs a handler, and decides how its attempt ended."""

from __future__ import annotations

import random
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from iii_pgqueue import codec, steps
from iii_pgqueue.attempt.job import Job
from iii_pgqueue.attempt.record import Attempt, Failure, current
from iii_pgqueue.errors import DatabaseUnavailable, InvalidInput, Reject, Snooze
from iii_pgqueue.steps import Invoke, Op
from iii_pgqueue.store.call import DEADLOCK, LOCK_TIMEOUT, sqlstate_of

_SUMMARY_LENGTH = 2_000
_DETAIL_LENGTH = 20_000
_REVOKED = {"timed_out": "timed out", "cancelled": "cancelled while running"}
_STALLED = "a plain call in an `async def` can't wait for a lock, as its `_async` twin would"


def perform(attempt: Attempt) -> Op[None]:
    """Never raises. Afterwards the attempt is `settled`, has a `failure`, or awaits its commit."""
    current.set(attempt)
    try:
        yield from attempt.desk.registry.host.attempt(attempt, _body(attempt))
    except BaseException as error:
        attempt.ended = True
        if not attempt.settled:
            attempt.error, attempt.failure = error, failure_of(attempt, error)


def _body(attempt: Attempt) -> Op[None]:
    try:
        hooks = attempt.desk.registry.around_job
        yield from _within(hooks, attempt) if hooks else _handle(attempt)
        attempt.ended = True
        if attempt.transaction is not None:
            yield from attempt.transaction.commit(attempt.finish_call())
            attempt.settled = True
        attempt.succeeded = True
    finally:
        attempt.ended = True
        if attempt.transaction is not None:
            yield from attempt.transaction.close()


def _handle(attempt: Attempt) -> Op[None]:
    handler = attempt.handler
    if attempt.revoked is not None:
        attempt.check()
    try:
        payload = codec.decode(attempt.payload)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the payload can't be read: {error}") from None
    if handler.wants_receipt and type(payload) is dict:
        payload["messageReceiptId"] = attempt.id
    try:
        value = yield Invoke(handler.function, payload)
    except BaseException as error:
        if attempt.resources is not None:
            attempt.resources.__exit__(type(error), error, error.__traceback__)
        raise
    if attempt.resources is not None:
        attempt.resources.close()
    # A handler that held the GIL kept the watchdog from seeing this.
    if time.monotonic() > attempt.deadline:
        attempt.revoked = attempt.revoked or "timed_out"
    if attempt.revoked is not None:
        attempt.check()
    if value is not None:
        attempt.result = codec.encode(value, "the handler's result")


def _within(hooks: Sequence[Callable[[Job], Iterator[None]]], attempt: Attempt) -> Op[None]:
    """Run the handler inside each hook. One that catches its error does not undo it."""
    hook = hooks[0](Job.of(attempt))
    next(hook, None)
    try:
        yield from _within(hooks[1:], attempt) if hooks[1:] else _handle(attempt)
    except BaseException as error:
        try:
            hook.throw(error)  # type: ignore[attr-defined]
        except StopIteration:
            raise error from error.__cause__
        raise
    next(hook, None)


def failure_of(attempt: Attempt, error: BaseException) -> Failure:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]  # as from a TaskGroup
    if attempt.revoked in _REVOKED:
        return Failure(attempt.revoked, _REVOKED[attempt.revoked], _detail(error))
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
    if LOCK_TIMEOUT in sqlstates and attempt.stalls_loop:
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
        report.stack[:] = [frame for frame in report.stack if frame.filename != steps.__file__]
        text = "".join(report.format())
    except Exception:
        return _summary(error)
    return codec.storable(text, _DETAIL_LENGTH)
