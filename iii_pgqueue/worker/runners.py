"""Where handlers run: threads for `def`, and one event loop for `async def`.

Threads: the "exchange" thread calls `start`, the main one calls `tick`, and the handler's own
thread or task calls `done`.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any

from iii_pgqueue.attempt import Attempt, current, perform
from iii_pgqueue.attempt.attempt import Waiting
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.errors import IIIError
from iii_pgqueue.plain_waits import allow_plain_waits
from iii_pgqueue.sync_async import run, run_async, run_coroutine
from iii_pgqueue.worker.event_loop import EventLoop, NoThread, start_thread
from iii_pgqueue.worker.service import ThrottledLog
from iii_pgqueue.worker.stop_signal import StopSignal

_IDLE_SECONDS = 60.0
# A handler that never waits then ends without a turn of the loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}


class Runners:
    def __init__(
        self,
        registry: Registry,
        done: Callable[[Attempt], object],
        ask_for_tick: Callable[[], object],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.event_loop = EventLoop(loop)
        self.stop_signal = StopSignal(ask_for_tick)
        self._registry = registry
        self._done = done
        self._threadless = _Threadless()
        self._threads = _Threads(self._run)
        self._tasks: set[asyncio.Task[Any]] = set()
        # Each attempt gets a copy, so that no variable leaks from one job to the next.
        self._context = Context()
        self._context.run(run_coroutine.set, self._run_coroutine)

    def start(self, attempts: list[Attempt]) -> None:
        if plain := [attempt for attempt in attempts if not attempt.handler.is_async]:
            self._threads.start(plain)
        if len(plain) < len(attempts):
            others = [attempt for attempt in attempts if attempt.handler.is_async]
            try:
                self.event_loop.get()
            except NoThread as error:
                self._threadless.add(others, error)
            else:
                self.event_loop.call(partial(self._spawn, others))

    def tick(self) -> None:
        self.stop_signal.tick()
        for waiting in (self._threadless, self._threads.threadless):
            if again := list(iter(waiting.take, None)):
                self.start(again)

    def close(self, timeout: float) -> None:
        """The attempts have been revoked. Those that are async get a moment to clean up."""
        self._threads.close()
        until = time.monotonic() + timeout
        while self._tasks and time.monotonic() < until:
            time.sleep(0.005)

    def _run(self, attempt: Attempt) -> None:
        self._context.copy().run(run, perform(attempt, self._registry))
        if attempt.error is not None:
            run(self.stop_signal.excuse(attempt))
        self._done(attempt)

    def _spawn(self, attempts: list[Attempt]) -> None:
        loop = asyncio.get_running_loop()
        for attempt in attempts:
            asyncio.Task(
                self._run_async(attempt), loop=loop, context=self._context.copy(), **_EAGER
            )

    async def _run_async(self, attempt: Attempt) -> None:
        await self._until_revoked(attempt, run_async(perform(attempt, self._registry)))
        try:
            if attempt.error is not None:
                await run_async(self.stop_signal.excuse(attempt))
        finally:
            self._done(attempt)

    async def _until_revoked(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any]) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)  # this also keeps the task alive, since its loop does not
        attempt.on_revoke = partial(self.event_loop.call, task.cancel)
        try:
            return await allow_plain_waits(coroutine)
        finally:
            attempt.on_revoke = None
            self._tasks.discard(task)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """For a `def` that returned one, as the plain decorator of an `async def` does.

        The `def` itself stays in its thread, since it might block, or call `asyncio.run`.
        """
        attempt = current.get()
        if attempt is None:  # in a process that a handler forked, which has no loop
            return asyncio.run(coroutine)
        while True:
            try:
                self.event_loop.get()
                break
            except NoThread as error:
                attempt.check()
                self._threadless.log(error)
                with attempt.untimed():
                    time.sleep(0.1)
        if attempt.on_revoke is None and attempt.revoked is None:
            coroutine = self._until_revoked(attempt, coroutine)
        return self.event_loop.submit(coroutine).result()


class _Threadless:
    """Attempts for which no thread could be started. That is not their doing, so it isn't timed."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Attempt, ExitStack]] = deque()
        self._log = ThrottledLog("jobs wait for a thread")

    def log(self, error: NoThread) -> None:
        self._log.add(IIIError(str(error)))

    def add(self, attempts: list[Attempt], error: NoThread) -> None:
        self.log(error)
        for attempt in attempts:
            clock = ExitStack()
            clock.enter_context(attempt.untimed())
            attempt.waiting = Waiting(f"a thread ({error})", attempt.claim.received)
            self._waiting.append((attempt, clock))

    def take(self) -> Attempt | None:
        try:
            attempt, clock = self._waiting.popleft()
        except IndexError:
            return None
        attempt.waiting = None
        clock.close()
        return attempt


class _Threads:
    """Starts every attempt at once, on as few threads as that takes.

    A thread that takes an attempt wakes just one more. If the handler blocks, that one carries
    on; if not, the first has done the whole batch before the second gets the GIL.
    """

    def __init__(self, run: Callable[[Attempt], None]) -> None:
        self._run = run
        self.threadless = _Threadless()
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
                start_thread("iii-handler", self._work)
            except NoThread as error:
                self._waking = False
                with suppress(IndexError):
                    while True:
                        self.threadless.add([self._waiting.popleft()], error)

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
                break
            if waiting and not self._waking:
                self._wake_one()
            self._run(attempt)
        while held_up := self.threadless.take():
            self._run(held_up)
