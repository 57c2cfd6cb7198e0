"""Fires the schedules. Every worker that declares one tries, and the database lets one win."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta

from iii_pgqueue.codec import decode
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.registry import Schedule
from iii_pgqueue.steps import run
from iii_pgqueue.store import enqueue
from iii_pgqueue.store.call import Call
from iii_pgqueue.worker.desk import WorkerDesk
from iii_pgqueue.worker.service import Complaints, Service

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
# The database's clock decides, so a long wait is measured against it again.
_LONGEST_WAIT = 60.0
_RETRY_SECONDS = 5.0


class Scheduler:
    def __init__(self, desk: WorkerDesk) -> None:
        self._desk = desk
        self._due: dict[str, float] = {}
        self._declared: set[str] = set()
        self._complaints = Complaints("schedules")
        self.service = Service("scheduler", self.turn)

    def turn(self) -> float:
        for name, schedule in list(self._desk.registry.schedules.items()):
            if self._due.get(name, 0) <= time.monotonic() and not self._desk.stopping:
                try:
                    wait = self._fire(schedule)
                except DatabaseUnavailable:
                    raise
                except Exception as error:  # the other schedules must go on
                    self._complaints.add(error)
                    wait = _RETRY_SECONDS
                self._due[name] = time.monotonic() + wait
        now = time.monotonic()
        return max(min([now + 1, *self._due.values()]) - now, 0.001)

    def _fire(self, schedule: Schedule) -> float:
        """Enqueue the latest tick, unless that is done. Returns the seconds until the next."""
        name, cron = schedule.name, schedule.cron
        # Declared only once, or an old and a new release would keep resetting each other's.
        if name in self._declared:
            now, last = self._ask(Call("_tick", name, None, None, None))
        else:
            what = cron.expression, cron.timezone, schedule.queue(), schedule.function_id
            now, last = self._ask(Call("_declare_schedule", name, *what))
            self._declared.add(name)
        asked = time.monotonic()
        tick = cron.latest(now)
        if tick is not None and tick > last:
            job = schedule.job(tick)
            micros = str((tick - _EPOCH) // _MICROSECOND)
            self._ask(Call("_tick", name, micros, job[1], enqueue.deferred([job])))
        following = cron.after(now)
        wait = (following - now).total_seconds() if following else _LONGEST_WAIT
        return min(wait, _LONGEST_WAIT) - (time.monotonic() - asked)

    def _ask(self, call: Call) -> list[datetime]:
        return [_EPOCH + micros * _MICROSECOND for micros in decode(run(self._desk.call(call)))]
