"""Runs a handler, and decides how its attempt ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from iii_pgqueue import codec
from iii_pgqueue.attempt.attempt import Attempt, current
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.job import Job
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.attempt.triggered import RECEIPT_KEY, passes_condition, replace_inherited_receipt
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Invoke, Op


def perform(attempt: Attempt, registry: Registry) -> Op[None]:
    """Never raises. Afterwards the attempt is `ended` or, if it committed by itself, `recorded`."""
    current.set(attempt)
    try:
        yield from registry.integration.attempt(attempt, _body(attempt, registry))
    except BaseException as error:
        if attempt.state != "recorded":
            attempt.error, attempt.failure = error, failure_of(attempt, error)
            attempt.state = "ended"


def _body(attempt: Attempt, registry: Registry) -> Op[None]:
    try:
        hooks = registry.around_job
        yield from _within(hooks, attempt, registry) if hooks else _handle(attempt, registry)
        if attempt.has_participants:
            yield from _flush(attempt)  # what the hooks added
            for participant in attempt.participants:
                yield from participant.before_commit()
        if attempt.transaction is None:
            attempt.state = "ended"
            return
        attempt.state = "returned"
        yield from attempt.transaction.commit(attempt.complete_call())
        attempt.state = "recorded"
    finally:
        if attempt.state == "running":
            attempt.state = "returned"
        if attempt.transaction is not None:
            yield from attempt.transaction.close()


def _handle(attempt: Attempt, registry: Registry) -> Op[None]:
    handler = attempt.handler
    if attempt.revoked is not None:
        attempt.check()
    try:
        payload = codec.decode(attempt.claimed.payload)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the payload can't be read: {error}") from None
    if handler.wants_receipt and type(payload) is dict:
        if RECEIPT_KEY in payload:
            yield from replace_inherited_receipt(attempt, payload)
        else:
            payload[RECEIPT_KEY] = attempt.id
    try:
        skipped = handler.id in registry.conditions and not (
            yield from passes_condition(attempt, registry)
        )
        value = None if skipped else (yield Invoke(handler.function, payload))
        if attempt.has_participants:
            yield from _flush(attempt)
    except BaseException as error:
        if attempt.held is not None:
            attempt.held.__exit__(type(error), error, error.__traceback__)
        raise
    if attempt.held is not None:
        attempt.held.close()
    # A handler that held the GIL kept the watchdog from seeing this.
    if time.monotonic() > attempt.deadline:
        attempt.give_up("timed_out")
    if attempt.revoked is not None:
        attempt.check()
    if handler.encode_result is not None:
        attempt.result = handler.encode_result(value)
    elif value is not None:
        attempt.result = codec.encode(value, "the handler's result")


def _flush(attempt: Attempt) -> Op[None]:
    for participant in attempt.participants:
        yield from participant.flush()


def _within(
    hooks: Sequence[Callable[[Job], Iterator[None]]], attempt: Attempt, registry: Registry
) -> Op[None]:
    """Run the handler inside each hook. One that catches its error does not undo it."""
    hook = hooks[0](Job.of(attempt))
    next(hook, None)
    try:
        yield from (
            _within(hooks[1:], attempt, registry) if hooks[1:] else _handle(attempt, registry)
        )
    except BaseException as error:
        try:
            hook.throw(error)  # type: ignore[attr-defined]
        except StopIteration:
            raise error from error.__cause__
        raise
    next(hook, None)
