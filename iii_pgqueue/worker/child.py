"""A process that the supervisor forks, seen from both sides."""

from __future__ import annotations

import ctypes
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from iii_pgqueue.errors import IIIError
from iii_pgqueue.worker.heartbeat import Exit
from iii_pgqueue.worker.watchdog import Deadline

HURRY = signal.SIGUSR1
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGALRM, HURRY)
_PR_SET_PDEATHSIG = 1

log = logging.getLogger("iii_pgqueue.worker")


class Child:
    """It tells its parent how it is doing in lines of JSON: `[word, detail]`."""

    def __init__(self, role: str, main: Callable[[Child], None]) -> None:
        self.role = role
        self.deadline = Deadline()
        self.born = time.monotonic()
        self.said: dict[str, str] = {}
        self.frozen = False
        self.overdue = False
        self._unread = b""
        self.pipe, self._mouth = os.pipe()
        os.set_blocking(self.pipe, False)
        parent = os.getpid()
        _flush()
        # Until the child has handlers of its own, it must not run ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self._live(parent, main)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        os.close(self._mouth)

    def say(self, word: str, detail: str = "") -> None:
        os.write(self._mouth, json.dumps([word, detail]).encode() + b"\n")

    def _live(self, parent: int, main: Callable[[Child], None]) -> NoReturn:
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            _default_signals()
            # Or a process that a handler forks would ignore `terminate()`.
            os.register_at_fork(after_in_child=_default_signals)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            _die_with(parent)
            main(self)
            self.say("done")
            status = 0
        except IIIError as error:
            self.say("failed", str(error))
        except BaseException:
            log.exception("the %s process failed", self.role)
        finally:
            # Not `sys.exit`: that would unwind the supervisor's stack and wait for stuck threads.
            _flush()
            os._exit(status)

    def listen(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self.pipe, 65536):
                *lines, self._unread = (self._unread + data).split(b"\n")
                self.said.update(map(json.loads, lines))

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def poll(self) -> Exit | None:
        """How it ended, if it has."""
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        self.listen()
        if pid == 0:
            return None
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            self.frozen = os.WIFSTOPPED(status)
            return None
        os.close(self.pipe)
        if "done" in self.said:
            return Exit()
        if self.overdue:
            cause = "it was killed, since a handler held the GIL past a timeout"
            return Exit(cause, overdue=self.deadline.alone)
        code = os.waitstatus_to_exitcode(status)
        return Exit(
            f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
        )


def _default_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # A terminal sends Ctrl-C to us too, but the supervisor decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)


def _die_with(parent: int) -> None:
    """Leave no orphan: with no heartbeats, its jobs would be run twice at once."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        # Unlike a thread, this needs no GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, name="iii-orphan", daemon=True).start()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
