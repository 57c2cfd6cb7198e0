"""The life of a worker process under a supervisor, from loading the application to its exit."""

from __future__ import annotations

import atexit
import ctypes
import io
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from iii_pgqueue.attempt.death import Death
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.worker import credentials
from iii_pgqueue.worker.parent import Parent, flush
from iii_pgqueue.worker.settings import Settings
from iii_pgqueue.worker.watchdog import Deadline
from iii_pgqueue.worker.worker import Worker

_THREADS_SECONDS = 2.0
"""How long the application's threads and pools get to end, at an exit."""

log = logging.getLogger("iii_pgqueue.worker")


class WorkerProcess:
    def __init__(
        self,
        load: Callable[[], tuple[Settings, Registry]],
        setting_up: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`load` imports the application. `setting_up` surrounds that and its lifespan's start."""
        self.load = load
        self._setting_up = setting_up
        self._registry = Registry()
        self._clean = False
        self._status = 0

    def run(self, parent: Parent, forked: bool) -> NoReturn:
        if forked:
            # Hooks run last first, so this one keeps those of the supervisor from running here.
            atexit.register(self._end_fork)
        parent.live(self._work, self._exit)

    def _work(self, parent: Parent) -> None:
        # Output to a file or a pipe is otherwise kept back, and lost if the process is killed.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        with ExitStack() as lifespan:
            with self._setting_up():
                worker = self._make_worker(parent)
                lifespan.enter_context(worker.opened())
            if parent.link.role == "reporter":
                for fields in parent.briefing():
                    Death(*fields).report(self._registry.after_death)
                parent.say("done", "clean")
                return
            if self._registry.after_death:
                parent.say("tracks errors")
            _obey_signals(worker, parent)
            worker.prepare()
            # Said before any job runs, so that a death in one is not taken for a false start.
            parent.say("ready", credentials.describe(worker.settings.url))
            worker.start()
            worker.wait()
            if worker.finished and not worker.settings.solo:
                parent.say("finished")
            self._clean = not worker.unfinished
            parent.say("done", "clean" if self._clean else "")

    def _make_worker(self, parent: Parent) -> Worker:
        link = parent.link
        settings, registry = self.load()
        parent.watch()
        self._registry = registry
        if isinstance(settings.config, str | os.PathLike):
            parent.say("config", os.path.realpath(settings.config))
        settings = replace(settings, supervisor=link.supervisor, solo=link.role == "solo")
        return Worker(settings, registry, Deadline(link.memory), partial(parent.say, "retiring"))

    def _exit(self, status: int) -> None:
        """Exit as Python does: join threads and pools, run `atexit` hooks, and close files.

        Python would wait for ever for a thread that a stuck handler uses, so an alarm ends that
        wait, as Ctrl-C would.
        """
        self._status = status
        sys.unraisablehook = partial(_unless_impatient, sys.unraisablehook)
        signal.signal(signal.SIGALRM, _stop_waiting)
        atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, _THREADS_SECONDS if self._clean else 0.2)
        ctypes.pythonapi.Py_Exit(status)

    def _end_fork(self) -> None:
        try:
            for flusher in self._registry.before_exit:
                flusher()
            logging.shutdown()
        finally:
            flush()
            os._exit(self._status)


def _obey_signals(worker: Worker, parent: Parent) -> None:
    def interrupted(number: int, _: object) -> None:
        worker.note_signal()
        if number == signal.SIGTERM:  # the supervisor decides what Ctrl-C means
            worker.stop()

    signal.signal(signal.SIGTERM, interrupted)
    signal.signal(signal.SIGINT, interrupted)
    parent.on_order(lambda hurry: worker.stop(0 if hurry else None))


class _Impatient(BaseException):
    pass


def _stop_waiting(*_: object) -> NoReturn:
    for process in multiprocessing.active_children():
        process.kill()
    raise _Impatient


def _unless_impatient(report: Callable[[Any], object], unraisable: Any) -> None:
    if unraisable.exc_type is not _Impatient:
        report(unraisable)
