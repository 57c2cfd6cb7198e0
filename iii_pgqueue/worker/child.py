"""A process that the supervisor starts, as the supervisor sees it. See also `parent.py`."""

from __future__ import annotations

import json
import math
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

from iii_pgqueue.worker import orphans
from iii_pgqueue.worker.heartbeat import Exit
from iii_pgqueue.worker.parent import HURRY, ORDER, SIGNALS, STOP, Link, Parent, flush
from iii_pgqueue.worker.watchdog import Deadline


class Child:
    def __init__(
        self, role: str, supervisor: str, main: Callable[[Parent], object], briefing: object
    ) -> None:
        """Fork. `main` runs in the new process, and must not return."""
        self.role = role
        self.born = time.monotonic()
        self.said: dict[str, str] = {}
        self.frozen = False
        self.overdue = False
        self.dismissed = False
        """Whether it was told to stop, so that another can take its place."""
        self.kill_at = math.inf
        self._unread = b""
        memory = _shared_file(Deadline.SIZE)
        os.pwrite(memory, json.dumps(briefing).encode(), Deadline.SIZE)
        self.deadline = Deadline(memory)
        self.pipe, reports = os.pipe()
        orders, self._orders = os.pipe()
        os.set_blocking(self.pipe, False)
        os.set_blocking(orders, False)
        link = Link(role, supervisor, os.getpid(), 0, reports, orders, memory)
        flush()
        # Until the child has handlers of its own, it must not run ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    main(Parent(link._replace(pid=os.getpid())))
                finally:
                    os._exit(1)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self._link = link._replace(pid=self.pid)
        for file in link.files:
            os.close(file)

    @property
    def leaving(self) -> bool:
        """Whether another process should do its work from now on."""
        return self.dismissed or "retiring" in self.said

    def listen(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self.pipe, 65536):
                *lines, self._unread = (self._unread + data).split(b"\n")
                self.said.update(map(json.loads, lines))

    def stop(self, hurry: bool = False) -> None:
        """Tell it to leave within its grace or, with `hurry`, at once."""
        if self._orders >= 0:
            with suppress(BrokenPipeError):
                os.write(self._orders, HURRY if hurry else STOP)
            self._signal(ORDER)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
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
        if status != 0 or self.said.get("done") != "clean":
            orphans.end_those_of(self._link, self.pipe)
        orders, self._orders = self._orders, -1
        os.close(orders)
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


def _shared_file(size: int) -> int:
    if hasattr(os, "memfd_create"):  # it needs no folder that can be written to
        file = os.memfd_create("iii-worker")
    else:
        with tempfile.TemporaryFile() as temporary:
            file = os.dup(temporary.fileno())
    os.ftruncate(file, size)
    return file
