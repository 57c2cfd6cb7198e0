"""A worker's background thread."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from iii_pgqueue.errors import IIIError

log = logging.getLogger("iii_pgqueue.worker")

_QUIET_SECONDS = 30.0


def new_queue() -> queue.SimpleQueue[Any]:
    """The class is looked up late, since gevent replaces it when the application is imported."""
    return queue.SimpleQueue()


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class ThrottledLog:
    """Logs a lasting fault now and then, not on every try."""

    def __init__(self, duty: str) -> None:
        self._duty = duty
        self._last: tuple[str, float] = ("", 0.0)

    def add(self, error: Exception) -> None:
        text, now = one_line(error), time.monotonic()
        if text != self._last[0] or now > self._last[1] + _QUIET_SECONDS:
            self._last = text, now
            log.warning("%s: %s", self._duty, text, exc_info=not isinstance(error, IIIError))


class Service:
    """Calls `turn` until it is closed. `turn` returns how long to wait before the next."""

    def __init__(self, duty: str, turn: Callable[[], float | None]) -> None:
        self._run_once = turn
        self._error_log = ThrottledLog(duty)
        self._wake = threading.Event()
        self.closed = False
        self._thread = threading.Thread(target=self._work, name=f"iii-{duty}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(timeout, 0))

    def _work(self) -> None:
        retry = 0.05
        while True:
            self._wake.clear()
            if self.closed:
                return
            began = time.monotonic()
            try:
                pause = self._run_once()
            except Exception as error:
                if time.monotonic() > began + _QUIET_SECONDS:  # it went well until now
                    retry = 0.05
                if not self.closed:
                    self._error_log.add(error)
                time.sleep(retry)
                retry = min(retry * 2, 1.0)
            else:
                retry = 0.05
                if pause != 0:
                    self._wake.wait(pause)
