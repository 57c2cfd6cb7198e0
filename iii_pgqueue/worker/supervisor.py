"""Runs worker processes: sends their heartbeats, frees their jobs and replaces them.

It runs no handler, so a held GIL is not taken for death. It has no thread, so it may fork.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.worker import credentials
from iii_pgqueue.worker.child import HURRY, Child
from iii_pgqueue.worker.heartbeat import NOT_SIGNED_OFF, SIGN_OFF_SECONDS, Exit, Heartbeat
from iii_pgqueue.worker.service import ThrottledLog
from iii_pgqueue.worker.settings import GRACE_SECONDS, Settings, new_id
from iii_pgqueue.worker.watchdog import STUCK_SECONDS
from iii_pgqueue.worker.worker import Worker

_SOLOS = 4
_EXIT_SECONDS = 1.5
_SIDECAR_PAUSE = 2.0
_SETTLED_SECONDS = 5.0

log = logging.getLogger("iii_pgqueue.worker")


class Supervisor:
    def __init__(
        self,
        load: Callable[[], tuple[Settings, Registry]],
        processes: int = 1,
        grace: float = GRACE_SECONDS,
        sidecars: Mapping[str, Callable[[], None]] | None = None,
    ) -> None:
        """`load` imports the application, in each child.

        A sidecar gets a process of its own, and so sees this object as it was at the fork. It is
        started again when `url` becomes known, and whenever it ends.
        """
        self.id = new_id()
        self.url: str | None = None
        """The database, once a child has found it."""
        self._load = load
        self._processes = processes
        self._grace = grace
        self._sidecars = sidecars or {}
        self._children: list[Child] = []
        self._exits: dict[int, Exit] = {}
        self._sidecar_at = dict.fromkeys(self._sidecars, 0.0)
        self._heartbeat: Heartbeat | None = None
        self._error_log = ThrottledLog("heartbeat")
        self._kill_at = math.inf
        self._beat_at = self._spawn_at = 0.0
        self._early_deaths = 0
        self._calling = False
        self._failure: str | None = None

    @property
    def _stopping(self) -> bool:
        return self._kill_at < math.inf

    def run(self) -> None:
        """Until a signal or the end of a burst. Raises if the first process can't start."""
        wakeups, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        while True:
            self._review()
            if not self._working() and (self._stopping or not self._processes):
                break
            now = time.monotonic()
            if (self._exits or now >= self._beat_at) and now < self._kill_at:
                self._beat()
            self._spawn()
            wait = max(min(self._beat_at, self._kill_at) - time.monotonic(), 0.05)
            ready = select.select([wakeups, *(c.pipe for c in self._children)], [], [], wait)[0]
            if wakeups in ready:
                os.read(wakeups, 4096)
        for child in self._children:
            child.signal(signal.SIGKILL)
            os.waitpid(child.pid, 0)
        self._sign_off()
        if self._failure is not None:
            raise IIIError(self._failure)

    def _sign_off(self) -> None:
        """Hand back the jobs of the last children, if the database answers in time."""
        self._kill_at = time.monotonic() + SIGN_OFF_SECONDS
        signal.setitimer(signal.ITIMER_REAL, SIGN_OFF_SECONDS)
        self._beat()
        while self._heartbeat and self._exits and time.monotonic() < self._kill_at - 0.2:
            time.sleep(0.1)
            self._beat()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if self._heartbeat and self._exits:
            log.warning(NOT_SIGNED_OFF)

    def _working(self) -> list[Child]:
        return [child for child in self._children if child.role not in self._sidecars]

    def _on_signal(self, *_: object) -> None:
        hurry = self._stopping
        wait = _EXIT_SECONDS + (0 if hurry else self._grace)
        self._kill_at = min(self._kill_at, time.monotonic() + wait)
        signal.setitimer(signal.ITIMER_REAL, max(self._kill_at - time.monotonic(), 0.001))
        for child in self._working():
            child.signal(HURRY if hurry else signal.SIGTERM)

    def _on_alarm(self, *_: object) -> None:
        """A silent database must not make us miss the deadline of a shutdown."""
        if self._calling:
            self._calling = False
            raise DatabaseUnavailable("no answer before it was time to leave")

    def _review(self) -> None:
        now = time.monotonic()
        for child in list(self._children):
            end = child.poll()
            if self._heartbeat is None and "ready" in child.said:
                self._on_ready(
                    credentials.address(child.said["ready"], lambda: self._load()[0].url)
                )
            if end is not None:
                self._children.remove(child)
                self._on_exit(child, end)
            elif now >= self._kill_at:
                child.said["done"] = ""  # the deploy's doing, not a job's
                child.signal(signal.SIGKILL)
            elif now > child.deadline.get() + STUCK_SECONDS and not child.frozen:
                child.overdue = True
                child.signal(signal.SIGKILL)

    def _on_ready(self, url: str) -> None:
        self.url, self._heartbeat, self._beat_at = url, Heartbeat(url, self.id), 0.0
        for child in self._children:
            if child.role in self._sidecars:
                child.said["done"], self._sidecar_at[child.role] = "", 0.0
                child.signal(signal.SIGKILL)

    def _on_exit(self, child: Child, end: Exit) -> None:
        if child.role in self._sidecars:
            if end.cause is not None and not self._stopping:
                cause = child.said.get("failed", end.cause)
                log.error("the %s process died: %s", child.role, cause)
            return
        self._exits[child.pid] = end
        if "finished" in child.said:
            self._processes -= 1
        if end.cause is None or self._stopping:
            return
        cause = child.said.get("failed", end.cause)
        if "ready" in child.said:
            log.error("%s process %d died: %s", child.role, child.pid, cause)
        elif self._heartbeat is None:
            self._failure = child.said.get("failed") or f"the worker did not start: {cause}"
            self._on_signal()
        else:
            log.error("a %s process did not start: %s", child.role, cause)
        early = time.monotonic() < child.born + _SETTLED_SECONDS or "ready" not in child.said
        self._early_deaths = min(self._early_deaths + 1, 10) if early else 0
        # A death after the start is likely one job's doing, which the others should not wait for.
        longest = 1.0 if "ready" in child.said else 5.0
        self._spawn_at = child.born + min(0.05 * 2**self._early_deaths, longest)

    def _beat(self) -> None:
        self._beat_at = time.monotonic() + (self._heartbeat.interval if self._heartbeat else 1.0)
        if self._heartbeat is None:
            return
        alive = [child.pid for child in self._children if not child.frozen]
        try:
            self._calling = True
            suspects = self._heartbeat.beat(alive, self._exits, reap=not self._stopping)
            self._calling = False
        except IIIError as error:
            self._calling = False
            self._error_log.add(error)
            return
        self._exits.clear()
        solos = [child for child in self._children if child.role == "solo"]
        starting = sum("ready" not in child.said for child in solos)
        if not self._stopping and time.monotonic() >= self._spawn_at:
            for _ in range(min(suspects - starting, _SOLOS - len(solos))):
                self._fork("solo", partial(self._work, solo=True))

    def _spawn(self) -> None:
        if self._stopping:
            return
        roles = [child.role for child in self._children if "retiring" not in child.said]
        now = time.monotonic()
        for role, due in self._sidecar_at.items():
            if role not in roles and now >= due:
                self._sidecar_at[role] = now + _SIDECAR_PAUSE
                self._fork(role, self._run_sidecar)
        missing = self._processes - roles.count("worker")
        if missing > 0 and now < self._spawn_at:
            self._beat_at = min(self._beat_at, self._spawn_at)
            return
        for _ in range(missing):
            self._fork("worker", self._work)

    def _fork(self, role: str, main: Callable[[Child], None]) -> None:
        child = Child(role, main)
        self._children.append(child)
        if self._stopping:  # the signal came during the fork
            child.signal(signal.SIGTERM)

    def _run_sidecar(self, child: Child) -> None:
        self._sidecars[child.role]()

    def _work(self, child: Child, solo: bool = False) -> None:
        """The life of a worker process."""
        atexit._clear()  # those are the supervisor's
        settings, registry = self._load()
        settings = replace(settings, supervisor=self.id, grace=self._grace, solo=solo)
        worker = Worker(settings, registry, child.deadline, partial(child.say, "retiring"))
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        signal.signal(HURRY, lambda *_: worker.stop(grace=0))
        worker.prepare()
        # Said before any job runs, so that a death in one is not taken for a false start.
        child.say("ready", credentials.describe(settings.url))
        worker.start()
        worker.wait()
        if worker.finished and not solo:
            child.say("finished")
        atexit._run_exitfuncs()
