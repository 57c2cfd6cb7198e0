"""Fires the schedules that are stored, and those that this worker declares.

Every worker runs one. Each takes a batch of due rows, works out their ticks from the database's
clock, and has the database enqueue them. An idle one makes one indexed query a second.

Threads: the main one for the first turn, and then only the "scheduler" thread.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, partial

from iii_pgqueue import codec
from iii_pgqueue.attempt.declarations import Schedule
from iii_pgqueue.db import schedules
from iii_pgqueue.db.schedules import Due, Plan, Timetable
from iii_pgqueue.errors import DatabaseError, DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import Service
from iii_pgqueue.worker.subscriptions import Subscriptions

_BATCH = 250
_POLL_SECONDS = 1.0
_LONGEST_TURN = 3.0
_QUIET_SECONDS = 60.0
_LOGGED_AT_ONCE = 10

log = logging.getLogger("iii_pgqueue.worker")


class Scheduler:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._subscriptions = Subscriptions(context)
        self._declared: set[str] = set()
        """The fingerprints that it has stored at least once."""
        self._logged: set[str] = set()
        self._forget_logged_at = 0.0
        self.service = Service("scheduler", self.turn)

    def turn(self) -> float:
        """Fire what is due. Returns the seconds until the next turn."""
        self._subscriptions.store_missing()
        ours = {each.fingerprint: each for each in list(self._context.registry.schedules.values())}
        for fingerprint in ours.keys() - self._declared:
            self._declare(ours[fingerprint])
        end = time.monotonic() + _LONGEST_TURN
        while not self._context.stopping:
            asked = time.monotonic()
            taken = run(schedules.take(self._context, ours, _BATCH))
            if taken.due:
                ticks = cache(partial(_ticks_around, taken.now))
                self._fire(taken.now, [self._plan(due, ticks) for due in taken.due])
            # A row is missing if it was deleted by hand, or holds another release's declaration.
            elif not sum(self._declare(ours[fingerprint]) for fingerprint in taken.missing):
                wait = (taken.next - taken.now).total_seconds() if taken.next else _POLL_SECONDS
                return max(min(wait, _POLL_SECONDS) - (time.monotonic() - asked), 0.001)
            if time.monotonic() > end:
                for fingerprint in taken.missing:
                    self._declare(ours[fingerprint])
                return 0
        return _POLL_SECONDS

    def _declare(self, schedule: Schedule) -> bool:
        starting = schedule.fingerprint not in self._declared
        try:
            changed = run(
                schedules.declare(self._context, schedule.definition, schedule.queue(), starting)
            )
        except DatabaseUnavailable:
            raise
        except IIIError as error:  # the other schedules must go on
            self._warn(schedule.definition.name, str(error))
            return False
        self._declared.add(schedule.fingerprint)
        return changed

    def _plan(self, due: Due, ticks: Callable[[Timetable], list[datetime | None]]) -> Plan:
        try:
            tick, following = ticks(due.timetable)
            if tick is None or tick <= due.since:
                return Plan(due.name, due.since, None, following)
            metadata = None
            if not due.stored:
                metadata = self._context.registry.schedules[due.name].metadata(tick)
            return Plan(due.name, due.since, tick, following, metadata)
        except Exception as error:  # a zone that this machine lacks, or an on_enqueue hook's
            return Plan(due.name, due.since, error=_describe(error))

    def _fire(self, now: datetime, plans: Sequence[Plan]) -> None:
        try:
            fired = run(schedules.fire(self._context, now, plans))
        except DatabaseUnavailable:
            raise
        except DatabaseError as error:
            # One enqueue failed them all, as when its dedupe key is locked. Halving finds it.
            if len(plans) > 1:
                self._fire(now, plans[: len(plans) // 2])
                self._fire(now, plans[len(plans) // 2 :])
            elif plans[0].error is None:
                self._fire(now, [plans[0]._replace(error=_describe(error))])
            else:
                raise
            return
        for name, job in fired.skipped.items():
            log.info("schedule %s skipped a tick: job %s has not ended", codec.dumps(name), job)
        for name, why in fired.failed.items():
            self._warn(name, why)

    def _warn(self, name: str, why: str) -> None:
        """Each schedule once a minute, and not thousands that one cause has broken."""
        if time.monotonic() > self._forget_logged_at:
            self._logged, self._forget_logged_at = set(), time.monotonic() + _QUIET_SECONDS
        if name not in self._logged and len(self._logged) < _LOGGED_AT_ONCE:
            self._logged.add(name)
            log.warning("schedule %s can't fire: %s", codec.dumps(name), why)
            if len(self._logged) == _LOGGED_AT_ONCE:
                log.warning("more schedules may be failing; see `iii-pg schedules list --troubled`")


def _ticks_around(now: datetime, timetable: Timetable) -> list[datetime | None]:
    cron = timetable.parse()
    return [cron.latest(now), cron.after(now)]


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, IIIError) else f"{type(error).__name__}: {error}"
    return codec.storable(text, 2000)
