"""Holds an application's lifespan open, from a thread that is not the event loop's."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from iii_pgqueue.attempt.lifespan import Lifespan
from iii_pgqueue.worker.event_loop import EventLoop
from iii_pgqueue.worker.watchdog import STUCK_SECONDS

log = logging.getLogger("iii_pgqueue.worker")


def entered(
    function: Callable[[], Any] | None, loop: EventLoop, on_end: Callable[[], object] = lambda: None
) -> AbstractContextManager[Any]:
    """Gives what the lifespan yields.

    An async one can end by itself, as when a task of its `TaskGroup` fails. `on_end` must then stop
    the jobs, whose resources are gone; the error is raised when the block is left.
    """
    if function is None:
        return nullcontext()
    lifespan = Lifespan(function)
    return _on_loop(lifespan, loop, on_end) if lifespan.is_async else lifespan.entered()


@contextmanager
def _on_loop(lifespan: Lifespan, loop: EventLoop, on_end: Callable[[], object]) -> Iterator[Any]:
    opened, leave = Future[Any](), asyncio.Event()

    async def hold() -> None:
        async with lifespan.entered_async() as resources:
            opened.set_result(resources)
            try:
                await leave.wait()
            finally:
                on_end()

    ended = loop.submit(hold())
    try:
        wait([opened, ended], return_when=FIRST_COMPLETED)
        yield (opened if opened.done() else ended).result()
    finally:
        if opened.done():
            _leave(loop, leave, ended)


def _leave(loop: EventLoop, leave: asyncio.Event, ended: Future[None]) -> None:
    async def ask() -> None:
        leave.set()

    if ended.done() or wait([loop.submit(ask())], STUCK_SECONDS).done:
        ended.result()
    else:
        log.warning("a handler blocks the event loop, so the lifespan can't be closed")
