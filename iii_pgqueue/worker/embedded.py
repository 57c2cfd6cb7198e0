"""A worker inside the application's own process: `run`, `start`, `serve` and `shutdown`."""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.worker.event_loop import start_thread
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.worker import EmbeddedWorker

_within: ContextVar[bool] = ContextVar("iii_within_worker", default=False)
"""True in a lifespan, and in a signal handler that has interrupted `run`."""

log = logging.getLogger("iii_pgqueue.worker")


class Embedded:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self.worker = EmbeddedWorker(settings, registry)
        self._pid = os.getpid()
        self._started = _uncancellable()
        """Gets what the lifespan yielded, or the error that prevented the start."""
        self._stopped = _uncancellable()

    @property
    def running(self) -> bool:
        # Threads do not survive a fork.
        return self._pid == os.getpid() and not self._stopped.done()

    def run(self) -> None:
        outside = _within.set(True)
        try:
            with self.worker.opened() as resources, self._stopped_by_signals():
                self.worker.prepare()
                self.worker.start()
                self._started.set_result(resources)
                self.worker.wait()
        except BaseException as error:
            self._stopped.set_result(error)
            if not self._started.done():
                self._started.set_exception(error)
            raise
        else:
            self._stopped.set_result(None)
        finally:
            _within.reset(outside)
            atexit.unregister(self.shutdown)

    def start(self) -> None:
        atexit.register(self.shutdown)
        self._run_in_thread()
        self._started.result()

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[Any]:
        self._run_in_thread()
        try:
            yield await asyncio.wrap_future(self._started)
        finally:
            self.worker.stop()
            try:
                error = await asyncio.wrap_future(self._stopped)
            except asyncio.CancelledError:
                self.worker.stop(0)
                await asyncio.wrap_future(self._stopped)
                raise
        if error is not None:
            raise error

    def shutdown(self, grace: float | None = None) -> None:
        if self.running:
            self.worker.stop(grace)
            # A handler would be waiting for itself. So would a lifespan, or the handlers' loop.
            if current.get() is None and not _within.get() and not self._on_served_loop():
                self._stopped.result()

    def _on_served_loop(self) -> bool:
        with suppress(RuntimeError):
            return asyncio.get_running_loop() is self.worker.settings.event_loop
        return False

    def _run_in_thread(self) -> None:
        """One thread does it all, so that a lifespan ends in the thread where it began."""

        def work() -> None:
            try:
                self.run()
            except BaseException:
                if self._started.exception() is None:
                    log.exception("the worker ended with an error")

        try:
            start_thread("iii-worker", partial(copy_context().run, work))
        except BaseException as error:
            self._stopped.set_result(error)
            raise

    @contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        def stop(number: int, _: object) -> None:
            if os.getpid() == self._pid:
                self.worker.note_signal()
                self.worker.stop(0 if self.worker.stopping else None)
            else:  # a process that a handler forked, which has no worker to stop
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        previous = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _uncancellable() -> Future[Any]:
    """Cancelling a task that awaits a future would otherwise cancel the future too."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future
