"""Runs worker processes: sends their heartbeats, frees their jobs and replaces them.

It runs no handler, so a held GIL is not taken for death. It has no thread, so it may fork.
"""

from __future__ import annotations

import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable

from iii_pgqueue.attempt.death import Death
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.worker import credentials, orphans
from iii_pgqueue.worker.child import Child
from iii_pgqueue.worker.heartbeat import NOT_SIGNED_OFF, SIGN_OFF_SECONDS, Exit, Heartbeat
from iii_pgqueue.worker.parent import Parent
from iii_pgqueue.worker.process import WorkerProcess
from iii_pgqueue.worker.reload import Watcher
from iii_pgqueue.worker.service import ThrottledLog
from iii_pgqueue.worker.settings import GRACE_SECONDS, new_id
from iii_pgqueue.worker.watchdog import STUCK_SECONDS

_SOLOS = 4
_FINISHING = 3
"""For each of `processes`: how many may be finishing their jobs while a replacement starts."""
_CLEAN_UP_SECONDS = 10.0
_EXIT_SECONDS = 1.5
_SIDECAR_PAUSE = 2.0
_SETTLED_SECONDS = 5.0

log = logging.getLogger("iii_pgqueue.worker")


class Supervisor:
    def __init__(
        self,
        process: WorkerProcess,
        processes: int = 1,
        grace: float = GRACE_SECONDS,
        *,
        health: Callable[[Parent], None] | None = None,
        reload: bool = False,
        command: list[str] | None = None,
        guest: bool = False,
    ) -> None:
        """A worker process is a fork of this one, which runs `process` or executes `command`.

        `health` gets a process of its own, and so sees this object as it was at the fork. It is
        started again when `url` becomes known, and whenever it ends. A `guest` was called by a
        program that may have subprocesses of its own, which it must leave alone.
        """
        self.id = new_id()
        self.url: str | None = None
        """The database, once a child has found it."""
        self._process = process
        self._processes = processes
        self._grace = grace
        self._command = command
        self._guest = guest
        self._watcher = Watcher() if reload else None
        self._sidecars = {"health": health} if health else {}
        if self._watcher:
            self._sidecars["watcher"] = self._watcher.run
        self._may_load = not reload
        """With `reload`: not until the files are watched, nor again while they can't be loaded."""
        self._database: str | None = None
        self._tracks_errors = False
        self._deaths: list[Death] = []
        self._crowd_log = ThrottledLog("no new process is started")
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
            if not self._working() and (self._stopping or not (self._processes or self._deaths)):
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
            child.kill()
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
            child.stop(hurry)

    def _on_alarm(self, *_: object) -> None:
        """A silent database must not make us miss the deadline of a shutdown."""
        if self._calling:
            self._calling = False
            raise DatabaseUnavailable("no answer before it was time to leave")

    def _review(self) -> None:
        now = time.monotonic()
        for child in list(self._children):
            end = child.poll()
            self._hear(child, now)
            if end is not None:
                self._children.remove(child)
                self._on_exit(child, end)
            elif now >= min(self._kill_at, child.kill_at):
                if "done" in child.said and child.role not in self._sidecars:
                    log.warning("process %d took too long to clean up, and is killed", child.pid)
                child.said["done"], child.kill_at = "", math.inf  # our doing, not a job's
                child.kill()
            elif now > child.deadline.get() + STUCK_SECONDS and not child.frozen:
                child.overdue = True
                child.kill()
        if not self._guest:
            orphans.reap_all_but([child.pid for child in self._children])

    def _hear(self, child: Child, now: float) -> None:
        said = child.said
        self._tracks_errors |= "tracks errors" in said
        if "done" in said:
            child.kill_at = min(child.kill_at, now + max(self._grace, _CLEAN_UP_SECONDS))
        if said.get("ready"):
            # Reloaded code may name another database.
            if self._heartbeat is None or (self._watcher and not child.leaving):
                self._on_ready(said["ready"])
            said["ready"] = ""
        if self._watcher is None:
            return
        if (config := said.pop("config", self._watcher.config)) != self._watcher.config:
            self._watcher.config = config
            self._restart("watcher")
        if said.pop("watching", None) is not None:
            self._may_load = True
        if (changed := said.pop("changed", None)) is not None and not self._stopping:
            log.info("%s has changed; reloading", changed)
            self._may_load, self._spawn_at, self._early_deaths = True, 0.0, 0
            for old in self._working():
                old.dismissed = True
                old.kill_at = min(old.kill_at, now + self._grace + _EXIT_SECONDS)
                old.stop()

    def _on_ready(self, description: str) -> None:
        if description != self._database:
            self._database = description
            self.url = credentials.address(description, lambda: self._process.load()[0].url)
            self._heartbeat, self._beat_at = Heartbeat(self.url, self.id, self._on_death), 0.0
            self._restart("health")

    def _on_death(self, death: Death) -> None:
        if self._tracks_errors:
            self._deaths.append(death)

    def _restart(self, sidecar: str) -> None:
        for child in self._children:
            if child.role == sidecar:
                child.said["done"], self._sidecar_at[sidecar] = "", 0.0
                child.dismissed = True
                child.stop()

    def _on_exit(self, child: Child, end: Exit) -> None:
        cause = child.said.get("failed", end.cause)
        if child.role in self._sidecars or child.role == "reporter":
            if end.cause is not None and not self._stopping:
                log.error("the %s process died: %s", child.role, cause)
            return
        self._exits[child.pid] = end
        ready = "ready" in child.said
        if "finished" in child.said and not child.leaving:
            self._processes -= 1
        if end.cause is None and cause is not None:
            log.error("%s process %d did not end well: %s", child.role, child.pid, cause)
        if end.cause is None or self._stopping or (child.dismissed and not ready):
            return
        if ready:
            log.error("%s process %d died: %s", child.role, child.pid, cause)
        elif self._watcher and "database" not in child.said:
            log.error("a %s process did not start: %s; waiting for a change", child.role, cause)
            self._may_load = False
        elif self._heartbeat is None:
            self._failure = child.said.get("failed") or f"the worker did not start: {cause}"
            self._on_signal()
        else:
            log.error("a %s process did not start: %s", child.role, cause)
        early = time.monotonic() < child.born + _SETTLED_SECONDS or not ready
        self._early_deaths = min(self._early_deaths + 1, 10) if early else 0
        # A death after the start is likely one job's doing, which the others should not wait for.
        longest = 1.0 if ready else 5.0
        self._spawn_at = child.born + min(0.05 * 2**self._early_deaths, longest)

    def _beat(self) -> None:
        self._beat_at = time.monotonic() + (self._heartbeat.interval if self._heartbeat else 1.0)
        if self._heartbeat is None:
            return
        alive = {child.pid: child.deadline.status for child in self._children if not child.frozen}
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
        if not self._stopping and self._may_load and time.monotonic() >= self._spawn_at:
            for _ in range(min(suspects - starting, _SOLOS - len(solos))):
                self._fork("solo")

    def _spawn(self) -> None:
        if self._stopping:
            return
        roles = [child.role for child in self._children if not child.leaving]
        now = time.monotonic()
        for role, due in self._sidecar_at.items():
            if role not in roles and now >= due:
                self._sidecar_at[role] = now + _SIDECAR_PAUSE
                self._fork(role)
        if self._deaths and "reporter" not in roles:
            # Only a process that has loaded the application can tell its error tracker.
            self._fork("reporter", self._deaths)
            self._deaths = []
        missing = self._processes - roles.count("worker")
        if missing <= 0 or not self._may_load:
            return
        if now < self._spawn_at:
            self._beat_at = min(self._beat_at, self._spawn_at)
            return
        finishing = sum(child.said.get("retiring") == "limit" for child in self._children)
        if finishing > _FINISHING * self._processes:
            self._crowd_log.add(IIIError("too many that reached a limit still have jobs running"))
            return
        for _ in range(missing):
            self._fork("worker")

    def _fork(self, role: str, briefing: object = None) -> None:
        child = Child(role, self.id, self._begin, briefing)
        self._children.append(child)
        if self._stopping:  # the signal came during the fork
            child.stop()

    def _begin(self, parent: Parent) -> None:
        """In the new process."""
        if parent.link.role in self._sidecars:
            parent.live(self._sidecars[parent.link.role])
        if self._command is not None:
            parent.execute(self._command)
        self._process.run(parent, forked=True)
