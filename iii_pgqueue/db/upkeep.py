"""Background care of the tables. See `sql/upkeep.sql` and `sql/sweep.sql`."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.db.call import Executor, ask
from iii_pgqueue.sync_async import Op

Positions: TypeAlias = dict[str, int]
"""Where each search resumes. Empty for the very start."""


class Batch(NamedTuple):
    more: bool
    """Whether more may be waiting."""
    positions: Positions


class SweepStep(NamedTuple):
    more: bool
    """Whether some table is only part read."""
    notes: list[str]
    """What it mended, or found that it can't."""


def purge(target: Executor, positions: Positions) -> Op[Batch]:
    """Delete one small batch of whatever has been kept for long enough."""
    answer = yield from ask(target, "_purge", dumps(positions))
    return Batch(answer["more"], answer["positions"])


def run_timers(target: Executor, positions: Positions) -> Op[Batch]:
    """Cancel a batch of expired jobs, and resume one of those that were put off."""
    answer = yield from ask(target, "_run_timers", dumps(positions))
    return Batch(answer["more"], answer["positions"])


def sweep(target: Executor) -> Op[SweepStep]:
    """Compare the next few pages of each table with the jobs' rows."""
    answer = yield from ask(target, "_sweep")
    return SweepStep(answer["more"], answer["notes"])
