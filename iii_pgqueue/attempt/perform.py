"""Runs a handler, and decides how its attempt ended."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from inspect import isasyncgenfunction
from types import CoroutineType
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt import pending
from iii_pgqueue.attempt.attempt import Attempt, current
from iii_pgqueue.attempt.failure import failure_of, sole_error
from iii_pgqueue.attempt.job import Job
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.attempt.steps import steps_of
from iii_pgqueue.attempt.triggered import RECEIPT_KEY, passes_condition, replace_inherited_receipt
from iii_pgqueue.attempt.waits import Suspended, released_if_refused, require_wait_reached, waits_of
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.errors import InvalidInput, WorkflowError
from iii_pgqueue.sync_async import Invoke, Op, run_async

Hook = Callable[[Job], Iterator[None] | AsyncIterator[None]]


def perform(attempt: Attempt, registry: Registry) -> Op[None]:
    """Never raises. Afterwards the attempt is `ended` or, if it committed by itself, `recorded`."""
    current.set(attempt)
    try:
        body = _body(attempt, registry)
        if attempt.context.caller is not None and attempt.handler.is_async:
            body = _as_one_task(body)
        yield from registry.integration.attempt(attempt, body)
    except BaseException as error:
        if attempt.state != "recorded":
            attempt.error, attempt.failure = error, failure_of(attempt, error)
            attempt.state = "ended"
    else:
        # Its outcome may yet be refused, and an error tracker then looks for the same `Job`.
        if not registry.after_death:
            attempt.break_cycles()


def _as_one_task(body: Op[None]) -> Op[None]:
    """`drain` has no event loop of its own, and async hooks must share a task with the handler."""
    yield Invoke(run_async, body)


def _body(attempt: Attempt, registry: Registry) -> Op[None]:
    try:
        hooks = registry.around_job
        suspension = (
            yield from _within(hooks, attempt, registry) if hooks else _handle(attempt, registry)
        )
        if attempt.participants:
            yield from _flush(attempt)  # what the hooks added
            for participant in attempt.participants:
                yield from participant.before_commit()
        attempt.failure = suspension
        if attempt.transaction is None:
            attempt.state = "ended"
            return
        attempt.state = "returned"
        if suspension is None:
            yield from attempt.transaction.commit(attempt.ending_call())
        else:
            with released_if_refused(attempt):
                yield from attempt.transaction.commit(attempt.ending_call())
        attempt.state = "recorded"
    finally:
        if attempt.state == "running":
            attempt.state = "returned"
        if attempt.transaction is not None:
            yield from attempt.transaction.close()


def _handle(attempt: Attempt, registry: Registry) -> Op[Failure | None]:
    """Call the handler. Returns its suspension, if it has begun a wait."""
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
        skipped = (
            handler.id in registry.conditions
            and not attempt.claimed.details().get("has_steps")
            and not (yield from passes_condition(attempt, registry))
        )
        function = handler.function
        if registry.around_job and not handler.is_async:
            function = partial(_call_plain, attempt, registry.around_job)
        value = None if skipped else (yield Invoke(function, payload))
        if attempt.participants and attempt.halt is None:
            yield from _flush(attempt)
    except BaseException as error:
        if attempt.held is not None:
            attempt.held.__exit__(type(error), error, error.__traceback__)
        if isinstance(attempt.halt, Suspended) and (
            suspension := (yield from waits_of(attempt).conclude(error))
        ):
            return suspension
        if isinstance(attempt.halt, WorkflowError) and attempt.halt is not error:
            raise attempt.halt from error
        if handler.retry_on is not None and not isinstance(sole_error(error), handler.retry_on):
            attempt.not_retried = True
        raise
    if attempt.halt is not None:
        yield from waits_of(attempt).conclude(None)
        raise attempt.halt
    if attempt.claimed.extras:
        require_wait_reached(attempt)
    if attempt.held is not None:
        attempt.held.close()
    # A handler that held the GIL kept the watchdog from seeing this.
    if time.monotonic() > attempt.deadline:
        attempt.give_up("timed_out")
    if attempt.revoked is not None:
        attempt.check()
    if handler.encode_result is not None and not skipped:
        attempt.result = handler.encode_result(value)
    elif value is not None:
        attempt.result = codec.encode(value, "the handler's result")
    return None


def _flush(attempt: Attempt) -> Op[None]:
    for participant in attempt.participants:
        yield from participant.flush()


def _within(hooks: Sequence[Hook], attempt: Attempt, registry: Registry) -> Op[Failure | None]:
    """Run the handler inside each hook. One that catches its error does not undo it."""
    if not hooks:
        yield from _discount_hooks(attempt)
        return (yield from _handle(attempt, registry))
    hook = hooks[0](Job.of(attempt))
    if isinstance(hook, AsyncIterator) and not attempt.handler.is_async:
        return (yield from _within(hooks[1:], attempt, registry))
    yield from _resume(hook, None)
    try:
        suspension = yield from _within(hooks[1:], attempt, registry)
    except BaseException as error:
        yield from _resume(hook, error)
        raise
    yield from _resume(hook, None)
    return suspension


def _call_plain(attempt: Attempt, hooks: Sequence[Hook], payload: Any) -> Any:
    """An `async def` under a plain decorator shows itself only now, and gets the async hooks."""
    value = attempt.handler.function(payload)
    if type(value) is CoroutineType and (own := [h for h in hooks if isasyncgenfunction(h)]):
        return _await_within(own, attempt, value)
    return value


async def _await_within(hooks: Sequence[Hook], attempt: Attempt, coroutine: Any) -> Any:
    if not hooks:
        await run_async(_discount_hooks(attempt))
        return await coroutine
    hook = hooks[0](Job.of(attempt))
    with closing(coroutine):  # if a hook raises first, it is never awaited
        await _resume_async(hook, None)
        try:
            value = await _await_within(hooks[1:], attempt, coroutine)
        except BaseException as error:
            await _resume_async(hook, None if isinstance(attempt.halt, Suspended) else error)
            raise
    await _resume_async(hook, None)
    return value


def _discount_hooks(attempt: Attempt) -> Op[None]:
    """What the hooks have written so far is no obstacle to a step or a wait."""
    if attempt.buffered or attempt.transaction or attempt.participants:
        steps_of(attempt).clean = yield from pending.tally(attempt)


def _resume(hook: Any, error: BaseException | None) -> Op[None]:
    """Run a hook up to its `yield`, or from there to its end."""
    if isinstance(hook, AsyncIterator):
        yield Invoke(_resume_async, hook, error)
        return
    with suppress(StopIteration):
        next(hook) if error is None else hook.throw(error)


async def _resume_async(hook: Any, error: BaseException | None) -> None:
    with suppress(StopAsyncIteration):
        await (anext(hook) if error is None else hook.athrow(error))
