"""Lets a plain call in an `async def` wait as its twin does: by suspending its task, not the loop.

The task's code runs in a greenlet. A plain call that must wait leaves that greenlet where it is,
and hands what it waits for to the task. Greenlets are reused, since a new one for each job would
cost more than the rest of a short job.
"""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from iii_pgqueue import sync_async

T = TypeVar("T")

_YIELDED, _RETURNED, _RAISED, _WAITING = range(4)
_MOST_IDLE = 16


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.idle: list[_Runner] = []


_thread = _PerThread()


class _Runner(greenlet):
    def run(self, coroutine: Any, failed: bool, value: Any) -> None:
        while True:
            try:
                outcome = [_YIELDED, coroutine.throw(value) if failed else coroutine.send(value)]
            except StopIteration as end:
                outcome = [_RETURNED, end.value]
            except BaseException as error:
                outcome = [_RAISED, error]
            coroutine = value = None  # an idle runner must keep nothing of the last job alive
            coroutine, failed, value = self.parent.switch(outcome)  # type: ignore[union-attr]

    def wait(self, awaitable: Awaitable[T]) -> T:
        """`await`, from within a plain function."""
        steps, failed = awaitable.__await__(), False
        value: Any = None
        while True:
            try:
                future = steps.throw(value) if failed else steps.send(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            _, failed, value = self.parent.switch([_WAITING, future])  # type: ignore[union-attr]


@types.coroutine
def allow_plain_waits(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await this in place of the coroutine."""
    idle = _thread.idle
    runner: _Runner | None = None
    failed = False
    value: Any = None
    while True:
        if runner is None:
            runner = idle.pop() if idle else _Runner()
        runner.parent = task_greenlet = getcurrent()
        runner.gr_context = task_greenlet.gr_context
        outcome = runner.switch(coroutine, failed, value)
        value = outcome.pop()
        if outcome[0] != _WAITING:
            runner.gr_context = None
            if len(idle) < _MOST_IDLE:
                idle.append(runner)
            runner = None
        if outcome[0] == _RETURNED:
            return value  # type: ignore[no-any-return]
        if outcome[0] == _RAISED:
            raise value
        try:
            failed, value = False, (yield value)
        except BaseException as error:
            failed, value = True, error


def install_task_factory(
    loop: asyncio.AbstractEventLoop, applies: Callable[[], object]
) -> Callable[[], None]:
    """Allow plain waits in each task that is made while `applies()`. Returns what undoes that."""
    earlier = loop.get_task_factory()

    def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if applies() and type(coroutine) is types.CoroutineType:
            coroutine = _ChildTask(coroutine)
        if earlier is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return earlier(loop, coroutine, **options)

    def undo() -> None:
        if loop.get_task_factory() is make_task:
            loop.set_task_factory(earlier)

    loop.set_task_factory(make_task)
    return undo


class _ChildTask(Coroutine[Any, Any, Any]):
    """Looks like the coroutine that it runs, since libraries inspect a task's."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._steps: Any = None
        self.made_at = sync_async.tick()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return allow_plain_waits(self._coroutine)

    def send(self, value: Any) -> Any:
        self._steps = self._steps or allow_plain_waits(self._coroutine)
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return (self._steps or self._coroutine).throw(*error)

    def close(self) -> None:
        (self._steps or self._coroutine).close()


def _current_waiter() -> Callable[[Awaitable[Any]], Any] | None:
    runner = getcurrent()
    return runner.wait if type(runner) is _Runner else None


sync_async.find_waiter = _current_waiter
