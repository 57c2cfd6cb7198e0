"""Operations that are written once and run either blocking or under asyncio.

An operation is a generator. It yields a `Step` wherever it must wait, and is sent the answer.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from types import CoroutineType
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Step(Protocol):
    def run(self) -> Any: ...
    def run_async(self) -> Awaitable[Any]: ...


Op: TypeAlias = Generator[Step, Any, T]


find_waiter: Callable[[], Callable[[Awaitable[Any]], Any] | None] = type(None)
"""Gives a way to await from plain code, in a task that has one. `plain_waits.py` sets it."""

tick = itertools.count(1).__next__
"""A number that only rises, to tell which of two things in this process came first."""


def run(op: Op[T]) -> T:
    try:
        step = next(op)
        wait = find_waiter() if in_event_loop() else None
        while True:
            try:
                answer = step.run() if wait is None else wait(step.run_async())
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(answer)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(op: Op[T]) -> T:
    try:
        step = next(op)
        while True:
            try:
                answer = await step.run_async()
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(answer)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def twins(
    operation: Callable[P, Op[T]],
) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """The blocking and the async form of an operation."""

    @wraps(operation)
    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(operation(*args, **kwargs))

    @wraps(operation)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(operation(*args, **kwargs))

    plain.__name__ = operation.__name__.lstrip("_")
    twin.__name__ = f"{plain.__name__}_async"
    return plain, twin


def in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


class Sleep:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def run(self) -> None:
        time.sleep(self.seconds)

    def run_async(self) -> Awaitable[None]:
        return asyncio.sleep(self.seconds)


class Await:
    """The result that another thread or task gives to a future."""

    def __init__(self, future: Future[Any]) -> None:
        self.future = future

    def run(self) -> Any:
        return self.future.result()

    def run_async(self) -> Awaitable[Any]:
        return asyncio.wrap_future(self.future)


class Blocking:
    """A call that blocks, and so needs a thread under asyncio."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.run = function

    def run_async(self) -> Awaitable[Any]:
        return asyncio.to_thread(self.run)


class StallsLoop:
    """Whether waiting here stops an event loop, as a plain call does outside a job's tasks."""

    def run(self) -> bool:
        return in_event_loop()

    async def run_async(self) -> bool:
        return False


run_coroutine: contextvars.ContextVar[Callable[[Coroutine[Any, Any, Any]], Any] | None] = (
    contextvars.ContextVar("iii_run_coroutine", default=None)
)
"""How to run a coroutine that a `def` returned, as a decorated `async def` does, and wait for it.

A worker sets it, so that they all share its one loop, and with it the application's clients.
"""


class Invoke:
    """A call of a user's function, which may be `def` or `async def`."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def run(self) -> Any:
        value = self.function(*self.arguments)
        if type(value) is not CoroutineType:
            return value
        if (shared := run_coroutine.get()) is not None and not in_event_loop():
            return shared(value)
        # In a thread of its own, since this one may already be running a loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, value).result()

    async def run_async(self) -> Any:
        value = self.function(*self.arguments)
        return await value if type(value) is CoroutineType else value
