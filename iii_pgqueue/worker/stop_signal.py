"""Hands back a job that failed only because the signal that stops the worker hit its subprocess.

Ctrl-C reaches a terminal's whole process group, and systemd sends SIGTERM to every process of a
service. A handler may report its subprocess's end with any error, so the error alone doesn't tell.
Nor do we know whose subprocess it was, so in doubt the job gets one more run.

Threads: the main one calls `tick`, and each handler's own thread or task calls `excuse`.
"""

from __future__ import annotations

import os
import resource
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from subprocess import CalledProcessError

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.failure import causes, failure_of
from iii_pgqueue.errors import Reject, Snooze
from iii_pgqueue.sync_async import Op, Sleep

_CAUSE = "the signal that stopped its worker also ended a subprocess"
# As Python reports a death by a signal, and as a shell does.
_STATUSES = {-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT}
# A subprocess may get the signal first. Under `serve`, the web server also ends its requests first.
_WAIT_IF_KILLED = 1.0
_WAIT_IF_ENDED = 0.05
_WAIT_FOR_TICK = 2.0


class StopSignal:
    def __init__(self, ask_for_tick: Callable[[], object]) -> None:
        self._ask_for_tick = ask_for_tick
        self.received = False
        """Whether this process got one that may have gone to its subprocesses too."""
        self._usage = deque([_usage_of_subprocesses()], maxlen=2)
        self._noted_at = self._ticked_at = time.monotonic()

    def tick(self) -> None:
        self._ticked_at = now = time.monotonic()
        if not self.received and now > self._noted_at + 0.25:
            self._usage.append(_usage_of_subprocesses())
            self._noted_at = now

    def excuse(self, attempt: Attempt) -> Op[None]:
        """For an attempt that has failed, and is not yet reported."""
        error = attempt.error
        if error is None or attempt.revoked is not None or isinstance(error, Reject | Snooze):
            return
        killed = any(map(_tells_of_a_kill, causes(error)))
        if not killed and not self._a_subprocess_ended():
            return
        until = time.monotonic() + (_WAIT_IF_KILLED if killed else _WAIT_IF_ENDED)
        while not (self.received or (killed and attempt.context.stopping)):
            if self._ticked_at > until or time.monotonic() > until + _WAIT_FOR_TICK:
                return
            if time.monotonic() > until:
                # Python acts on a signal only in the main thread, which sleeps on if the kernel
                # gave the signal to another. So its absence counts only once that thread has run.
                self._ask_for_tick()
            yield Sleep(0.01)
        attempt.give_up("released", _CAUSE)
        attempt.failure = failure_of(attempt, error)

    def _a_subprocess_ended(self) -> bool:
        """Just now, or since the signal. One counts in the usage once it has been waited for."""
        if _usage_of_subprocesses() != self._usage[0]:
            return True
        if not self.received or not hasattr(os, "waitid"):
            return False
        try:
            return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return False


def _tells_of_a_kill(error: BaseException) -> bool:
    if isinstance(error, CalledProcessError):
        return error.returncode in _STATUSES
    return isinstance(error, BrokenExecutor)


def _usage_of_subprocesses() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_CHILDREN)
