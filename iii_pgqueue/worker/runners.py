"""Where handlers run: threads for `def`, and one event loop for `async def`.

Threads: the "exchange" thread calls `start`, and the handler's own thread calls `done`.
"""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from iii_pgqueue.attempt import Attempt, perform
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.sync_async import run, run_async

_IDLE_SECONDS = 60.0
# A handler that never waits then ends without a turn of the loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}

log = logging.getLogger("iii_pgqueue.worker")


class Threads:
    """Starts every attempt at once, on as few threads as that takes.

    A thread that takes an attempt wakes just one more. If the handler blocks, that one carries
    on; if not, the first has done the whole batch before the second gets the GIL.
    """

    def __init__(self, registry: Registry, done: Callable[[Attempt], object]) -> None:
        self._registry = registry
        self._done = done
        self._waiting: deque[Attempt] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = False
        self._closed = False

    def start(self, attempts: list[Attempt]) -> None:
        self._waiting.extend(attempts)
        if not self._waking:
            self._wake_one()

    def close(self) -> None:
        self._closed = True
        for _ in range(len(self._idle)):
            self._wake_one()

    def _wake_one(self) -> None:
        self._waking = True
        try:
            self._idle.pop().release()
        except IndexError:
            try:
                threading.Thread(target=self._work, name="iii-handler", daemon=True).start()
            except RuntimeError as error:
                self._waking = False
                log.warning("a job waits for a thread: %s", error)

    def _work(self) -> None:
        gate = threading.Lock()
        gate.acquire()
        while True:
            self._waking = False
            self._drain()
            if self._closed:
                return
            self._idle.append(gate)
            if not gate.acquire(timeout=_IDLE_SECONDS):
                try:
                    self._idle.remove(gate)
                except ValueError:  # we were picked just now
                    gate.acquire()
                else:
                    return

    def _drain(self) -> None:
        waiting = self._waiting
        while waiting:
            try:
                attempt = waiting.popleft()
            except IndexError:
                return
            if waiting and not self._waking:
                self._wake_one()
            # An empty context, so that no variable leaks from one job to the next.
            Context().run(run, perform(attempt, self._registry))
            self._done(attempt)


class Tasks:
    def __init__(self, registry: Registry, done: Callable[[Attempt], object]) -> None:
        self._registry = registry
        self._done = done
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._work, name="iii-async", daemon=True)
        self._closed = False

    def start(self, attempts: list[Attempt]) -> None:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread.start()
        self._loop.call_soon_threadsafe(self._spawn, self._loop, attempts)

    def close(self, timeout: float) -> None:
        """Cancel what still runs, and give it a moment to clean up."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._stop, self._loop)
            self._thread.join(max(timeout, 0))

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._closed = True
        loop.stop()

    def _work(self) -> None:
        loop = self._loop
        assert loop is not None
        while not self._closed:
            try:
                loop.run_forever()
            except BaseException:  # asyncio lets a task's SystemExit out
                log.exception("a task tried to end the event loop")
        if left := asyncio.all_tasks(loop):
            for task in left:
                if not task.cancelling():
                    task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        loop.close()

    def _spawn(self, loop: asyncio.AbstractEventLoop, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            asyncio.Task(self._run(loop, attempt), loop=loop, context=Context(), **_EAGER)

    async def _run(self, loop: asyncio.AbstractEventLoop, attempt: Attempt) -> None:
        task = asyncio.current_task(loop)
        assert task is not None
        # This also keeps the task alive, since its loop does not.
        attempt.on_revoke = partial(loop.call_soon_threadsafe, task.cancel)
        await run_async(perform(attempt, self._registry))
        attempt.on_revoke = None
        self._done(attempt)
