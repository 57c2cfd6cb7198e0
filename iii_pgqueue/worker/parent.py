"""The supervisor, as a process that it has started sees it. `child.py` is the other side.

The process reports in lines of JSON, `[word, detail]`. It is given orders through a second pipe,
and not by SIGTERM, so that it can tell them from a signal that reached its whole process group.
"""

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
from typing import Any, NamedTuple, NoReturn

from iii_pgqueue.errors import DatabaseUnavailable, IIIError, SchemaError
from iii_pgqueue.worker.watchdog import Deadline

ORDER = signal.SIGUSR1
"""Says that there is an order to read. A process that is still starting simply dies of it."""
STOP, HURRY = b"s", b"h"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGALRM, ORDER)
LOADING = ("worker", "solo", "reporter")
"""The roles that load the application."""
VARIABLE = "III_WORKER_PROCESS"
_PR_SET_PDEATHSIG = 1

log = logging.getLogger("iii_pgqueue.worker")


class Link(NamedTuple):
    """What ties a process to its supervisor. It is kept in `VARIABLE`, to survive an exec."""

    role: str
    supervisor: str
    parent_pid: int
    pid: int
    reports: int
    orders: int
    memory: int

    @property
    def files(self) -> tuple[int, ...]:
        return self.reports, self.orders, self.memory

    @property
    def text(self) -> str:
        return json.dumps(self)


class Parent:
    def __init__(self, link: Link) -> None:
        self.link = link

    @classmethod
    def inherited(cls) -> Parent | None:
        """Ours, if this process began in `execute`. Its subprocesses have the variable too."""
        link = Link(*json.loads(text)) if (text := os.environ.get(VARIABLE)) else None
        if link is None or link.pid != os.getpid():
            return None
        for file in link.files:
            os.set_inheritable(file, False)
        return cls(link)

    def say(self, word: str, detail: str = "") -> None:
        os.write(self.link.reports, json.dumps([word, detail]).encode() + b"\n")

    def briefing(self) -> Any:
        """What the supervisor gave this process to do. It comes after the deadline, in its file."""
        size = os.fstat(self.link.memory).st_size - Deadline.SIZE
        return json.loads(os.pread(self.link.memory, size, Deadline.SIZE))

    def on_order(self, obey: Callable[[bool], object]) -> None:
        """Call `obey(hurry)`, in a signal handler, when told to stop."""

        def read(*_: object) -> None:
            with suppress(BlockingIOError):
                obey(HURRY in os.read(self.link.orders, 4096))

        signal.signal(ORDER, read)

    def stop_file(self) -> int:
        """In place of `on_order`: a file that becomes readable when we are told to stop."""
        signal.signal(ORDER, signal.SIG_IGN)
        return self.link.orders

    def execute(self, command: list[str]) -> NoReturn:
        """Become a new interpreter, which runs `command` and then finds us by `inherited`."""
        self._leave_supervisor()
        for file in self.link.files:
            os.set_inheritable(file, True)
        # Ctrl-C waits for `live`, or it would print a traceback from the middle of an import.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(SIGNALS) - {signal.SIGINT})
        os.execv(command[0], command)

    def live(
        self, main: Callable[[Parent], object], exit: Callable[[int], object] | None = None
    ) -> NoReturn:
        """Run `main` and end the process. An exception would unwind the supervisor's own stack."""
        status = 1
        try:
            self._leave_supervisor()
            # Or a process that a handler forks would ignore `terminate()`.
            os.register_at_fork(after_in_child=_default_signals)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            if self.link.role not in LOADING:
                self.watch()
            main(self)
            status = 0
        except IIIError as error:
            self.say("failed", str(error))
            if isinstance(error, DatabaseUnavailable | SchemaError):
                self.say("database")
        except BaseException:
            log.exception("the %s process failed", self.link.role)
        finally:
            flush()
            if exit is not None:
                exit(status)
            os._exit(status)

    def _leave_supervisor(self) -> None:
        os.environ[VARIABLE] = self.link.text
        signal.set_wakeup_fd(-1)
        _default_signals()
        # Leave no orphan: with no heartbeats, its jobs would be run twice at once. Unlike `watch`,
        # this needs no GIL.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch(self) -> None:
        """Exit if the supervisor dies. A worker calls it once the application is imported, since
        gevent can't patch a process that has a second thread."""

        def watch() -> None:
            while os.getppid() == self.link.parent_pid:
                time.sleep(0.5)
            os._exit(1)

        threading.Thread(target=watch, name="iii-orphan", daemon=True).start()


def _default_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # A terminal sends Ctrl-C to us too, but the supervisor decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
