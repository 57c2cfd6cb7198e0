"""One process's worker: it starts the threads, watches the attempts, and stops.

Threads: the one that calls `wait` owns it. Any other, or a signal handler, may call `stop`.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from iii_pgqueue.attempt.death import Death
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.worker import lifespan, logs
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.heartbeat import NOT_SIGNED_OFF, SIGN_OFF_SECONDS, Exit, Heartbeat
from iii_pgqueue.worker.loop import Loop
from iii_pgqueue.worker.scheduler import Scheduler
from iii_pgqueue.worker.service import Service
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.upkeep import Upkeep
from iii_pgqueue.worker.watchdog import Deadline, Watchdog

_TICK_SECONDS = 0.5

log = logging.getLogger("iii_pgqueue.worker")


class Worker:
    """Under a supervisor, which sends its heartbeats and takes back its jobs when it exits."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        deadline: Deadline | None = None,
        replace_me: Callable[[str], object] | None = None,
    ) -> None:
        """`replace_me` asks for another process, and gets the reason: "stuck" or "limit"."""
        self.settings = settings
        self.unfinished = 0
        """How many jobs it handed back as it stopped."""
        self._replace_me = replace_me
        self._replaced = False
        self._context = context = WorkerContext(settings.url, registry, settings.worker_name)
        self._watchdog = Watchdog(context, deadline or Deadline())
        self._loop = loop = Loop(settings, context, self._watchdog)
        self._runners = loop.runners
        self._scheduler = Scheduler(context)
        self._services = [
            *loop.services,
            *(context.reads.service, context.steps.service, self._watchdog.service),
        ]
        if not settings.solo:
            self._services += [self._scheduler.service, Upkeep(context).service]
        self._leave_at = math.inf

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The application's lifespan, inside which the rest is called. Gives what that yields."""
        context, event_loop = self._context, self._runners.event_loop
        try:
            held = lifespan.entered(context.registry.lifespan, event_loop, lambda: self.stop(0))
            with held as context.resources:
                yield context.resources
        finally:
            event_loop.close(0.5)

    def prepare(self) -> None:
        """Join the database. A fault in the set-up is raised here."""
        logs.tie_to_jobs()
        self._loop.limits.check_at_start()
        self._loop.member.prepare()
        if not self.settings.solo:
            self._scheduler.turn()  # a burst must not end before a missed tick is enqueued
            queues = ", ".join(self._loop.member.queues)
            log.info("worker %s is ready, on %s", self._context.worker_name, queues)

    def start(self) -> None:
        for service in self._services:
            service.start()

    def stop(self, grace: float | None = None) -> None:
        """Stop claiming, and leave within the grace. Safe in a signal handler."""
        self._context.stopping = True
        wait = self.settings.grace if grace is None else grace
        self._leave_at = min(self._leave_at, time.monotonic() + wait)
        self._watchdog.alarm()
        self._loop.nudge()

    def note_signal(self) -> None:
        """A signal to stop has come, and may have reached the handlers' subprocesses too."""
        self._runners.stop_signal.received = True

    @property
    def stopping(self) -> bool:
        return self._context.stopping

    @property
    def finished(self) -> bool:
        """Whether it stopped because it ran out of work."""
        return self._loop.finished

    def declared(self) -> None:
        """Take up a function or a schedule that came after the start."""
        self._loop.nudge()
        self._scheduler.service.wake()

    def wait(self) -> None:
        """Watch over the attempts until the worker has stopped."""
        try:
            while not self._may_leave():
                stuck = self._watchdog.watch(min(_TICK_SECONDS, self._leave_at - time.monotonic()))
                self._context.pool.trim()
                self._context.transactions.trim()
                self._runners.tick()
                if stuck and self._replace_me and not self.stopping:
                    message = "a handler won't stop, so this process will be replaced"
                    log.warning(message, extra=job_fields(stuck))
                    self._replace_me("stuck")
                    self.stop()
                elif self._loop.limits.reached and not self.stopping:
                    self._wind_down()
        finally:
            self._close()

    def _wind_down(self) -> None:
        """At a limit, running jobs get all their time: after a grace, a long one would never end.

        The next process starts as soon as this one has room to spare, so that it holds up no other.
        """
        running = len(self._watchdog.held)
        if self._replace_me and not self._replaced and running < self.settings.max_running:
            log.info("replacing process %d: %s", os.getpid(), self._loop.limits.reached)
            self._replaced = True
            self._replace_me("limit")
        if not running:
            self.stop()

    def _may_leave(self) -> bool:
        if not self.stopping:
            return False
        return time.monotonic() >= self._leave_at or self._watchdog.only_stuck_remain()

    def _close(self) -> None:
        loop, deadline = self._loop, time.monotonic() + 0.5
        for service in self._services:
            service.close()
        loop.nudge()
        # A claim may be on its way. It is handed back with the rest.
        loop.service.join(deadline - time.monotonic())
        self.unfinished = len(self._watchdog.held)
        if self.unfinished:
            log.warning("handing back %d unfinished jobs", self.unfinished)
        self._watchdog.revoke_all()
        loop.listener.close()
        self._runners.close(deadline - time.monotonic())
        loop.member.connection = None
        self._context.pool.close_for_good()
        self._context.transactions.close_for_good()


class EmbeddedWorker(Worker):
    """In an application's own process, where it must send its own heartbeats."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        super().__init__(settings, registry)
        on_death = partial(Death.report, hooks=registry.after_death)
        self._new_heartbeat = partial(Heartbeat, settings.url, settings.supervisor, on_death)
        self._heartbeat = self._new_heartbeat()
        self._heartbeat_service = Service("heartbeat", self._beat)
        self._services.append(self._heartbeat_service)
        # A thread, so that a silent database can't hold up the exit. It is started early, since
        # none can be started while the interpreter exits.
        self._sign_off_service = Service("sign-off", self._sign_off)
        self._left = False
        self._signed_off = threading.Event()

    def start(self) -> None:
        super().start()
        self._sign_off_service.start()

    def _beat(self) -> float:
        if self._heartbeat.beat({os.getpid(): self._watchdog.status}, {}):
            self._loop.isolate()
        return self._heartbeat.interval

    def _close(self) -> None:
        super()._close()
        self._left = True
        self._sign_off_service.wake()
        if not self._signed_off.wait(SIGN_OFF_SECONDS):
            log.warning(NOT_SIGNED_OFF)
        self._sign_off_service.close()
        self._heartbeat_service.join(0.1)
        self._heartbeat.close()

    def _sign_off(self) -> None:
        if self._left:
            # A connection of its own: the heartbeat's may be in the middle of a call.
            self._new_heartbeat().beat({}, {os.getpid(): Exit()})
            self._signed_off.set()
