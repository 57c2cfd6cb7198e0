"""Fires the schedules. Every worker that declares one tries, and the database lets one win.

Threads: the main one for the first round, and then only the "scheduler" thread.
"""

from __future__ import annotations

import time

from iii_pgqueue.attempt.registry import Schedule
from iii_pgqueue.db import schedules
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import Service, ThrottledLog

# The database's clock decides, so a long wait is measured against it again.
_LONGEST_WAIT = 60.0
_RETRY_SECONDS = 5.0


class Scheduler:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._due: dict[str, float] = {}
        self._declared: set[str] = set()
        self._error_log = ThrottledLog("schedules")
        self.service = Service("scheduler", self.turn)

    def turn(self) -> float:
        for name, schedule in list(self._context.registry.schedules.items()):
            if self._due.get(name, 0) <= time.monotonic() and not self._context.stopping:
                try:
                    wait = self._fire(schedule)
                except DatabaseUnavailable:
                    raise
                except Exception as error:  # the other schedules must go on
                    self._error_log.add(error)
                    wait = _RETRY_SECONDS
                self._due[name] = time.monotonic() + wait
        now = time.monotonic()
        return max(min([now + 1, *self._due.values()]) - now, 0.001)

    def _fire(self, schedule: Schedule) -> float:
        """Enqueue the latest tick, unless that is done. Returns the seconds until the next."""
        name, cron = schedule.name, schedule.cron
        # Declared only once, or an old and a new release would keep resetting each other's.
        if name in self._declared:
            now, last = run(schedules.read(self._context, name))
        else:
            what = cron.expression, cron.timezone, schedule.queue(), schedule.function_id
            now, last = run(schedules.declare(self._context, name, *what))
            self._declared.add(name)
        asked = time.monotonic()
        tick = cron.latest(now)
        if tick is not None and tick > last:
            run(schedules.fire(self._context, name, tick, schedule.job(tick)))
        following = cron.after(now)
        wait = (following - now).total_seconds() if following else _LONGEST_WAIT
        return min(wait, _LONGEST_WAIT) - (time.monotonic() - asked)
