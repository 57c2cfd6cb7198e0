"""Cron schedules' rows, which make each tick fire once."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from iii_pgqueue.db import effects
from iii_pgqueue.db.call import Executor, ask
from iii_pgqueue.db.enqueue import NewJob
from iii_pgqueue.sync_async import Op

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class Clock(NamedTuple):
    now: datetime
    """By the database's clock."""
    last_tick: datetime


def declare(
    target: Executor, name: str, cron: str, timezone: str, queue: str, function_id: str
) -> Op[Clock]:
    what = cron, timezone, queue, function_id
    return _clock((yield from ask(target, "_declare_schedule", name, *what)))


def read(target: Executor, name: str) -> Op[Clock]:
    return _clock((yield from ask(target, "_fire_tick", name, None, None, None)))


def fire(target: Executor, name: str, tick: datetime, job: NewJob) -> Op[object]:
    """Enqueue the job, unless another worker has fired this tick."""
    added = effects.Effects()
    added.add_jobs([job])
    micros = (tick - _EPOCH) // _MICROSECOND
    return ask(target, "_fire_tick", name, micros, job.id, effects.encode(added))


def _clock(answer: list[int]) -> Clock:
    return Clock(*(_EPOCH + micros * _MICROSECOND for micros in answer))
