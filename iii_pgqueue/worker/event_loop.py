"""The one event loop of a worker: its own, or that of whoever called `serve`.

Threads: any may call it. The "async" thread runs a loop that is the worker's own.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from iii_pgqueue.attempt import current
from iii_pgqueue.plain_waits import install_task_factory

T = TypeVar("T")

_CLEAN_UP_SECONDS = 1.0

log = logging.getLogger("iii_pgqueue.worker")


class NoThread(RuntimeError):
    """The system refused to start a thread. It may agree later."""


class EventLoop:
    def __init__(self, borrowed: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = borrowed
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._restore_task_factory = borrowed and install_task_factory(borrowed, current.get)

    def get(self) -> asyncio.AbstractEventLoop:
        """Starts it on first use. After `NoThread`, the next call tries again."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                install_task_factory(loop, current.get)
                try:
                    self._thread = start_thread("iii-async", lambda: self._run(loop))
                except NoThread:
                    loop.close()
                    raise
                self._loop = loop
            return self._loop

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run it as a task, in a copy of this context.

        Unlike `run_coroutine_threadsafe`, this passes on every error as it is, `SystemExit` too.
        """
        outcome = Future[T]()

        async def run() -> None:
            try:
                outcome.set_result(await coroutine)
            except BaseException as error:
                outcome.set_exception(error)

        def spawn() -> None:
            task = asyncio.create_task(run())
            self._tasks.add(task)  # a loop holds its tasks only weakly
            task.add_done_callback(self._tasks.discard)

        self.get().call_soon_threadsafe(spawn, context=copy_context())
        return outcome

    def call(self, function: Callable[[], object]) -> None:
        """Have the loop call it, unless the application has closed that loop."""
        with suppress(RuntimeError):
            self.get().call_soon_threadsafe(function)

    def close(self, timeout: float) -> None:
        """If the loop is our own: cancel what still runs on it, and let that clean up."""
        if self._restore_task_factory:
            self._restore_task_factory()
        if self._thread is not None and not self._closed:
            self.call(self._stop)
            self._thread.join(timeout)

    def _stop(self) -> None:
        self._closed = True
        asyncio.get_running_loop().stop()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._closed:
            try:
                loop.run_forever()
            except BaseException:  # asyncio lets a task's SystemExit out
                log.exception("a task tried to end the event loop")
        if left := asyncio.all_tasks(loop):
            for task in left:
                if not task.cancelling():
                    task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=_CLEAN_UP_SECONDS))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise NoThread(str(error)) from None
    return thread
