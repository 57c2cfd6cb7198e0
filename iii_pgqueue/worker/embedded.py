"""A worker inside the application's own process: `run`, `start` and `shutdown`."""

from __future__ import annotations

import atexit
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.worker import EmbeddedWorker


class Embedded:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self.worker = EmbeddedWorker(settings, registry)
        self._pid = os.getpid()
        self._stopped = threading.Event()

    @property
    def running(self) -> bool:
        # Threads do not survive a fork.
        return self._pid == os.getpid() and not self._stopped.is_set()

    def run(self) -> None:
        with self._stopped_by_signals():
            self._begin()
            self._wait()

    def start(self) -> None:
        self._begin()
        atexit.register(self.shutdown)
        threading.Thread(target=self._wait, name="iii-worker", daemon=True).start()

    def shutdown(self, grace: float | None = None) -> None:
        if self.running:
            self.worker.stop(grace)
            if current.get() is None:  # a handler would be waiting for itself
                self._stopped.wait()

    def _begin(self) -> None:
        try:
            self.worker.prepare()
            self.worker.start()
        except BaseException:
            self._stopped.set()
            raise

    def _wait(self) -> None:
        try:
            self.worker.wait()
        finally:
            self._stopped.set()
            atexit.unregister(self.shutdown)

    @contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        def stop(number: int, _: object) -> None:
            if os.getpid() == self._pid:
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
