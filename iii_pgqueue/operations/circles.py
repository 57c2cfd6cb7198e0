"""Finds suspended jobs that wait for each other, and so will never go on."""

from __future__ import annotations

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice, pairwise

from iii_pgqueue.db import steps
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.steps import GroupWait
from iii_pgqueue.operations.triggers import Trouble
from iii_pgqueue.operations.wording import quoted
from iii_pgqueue.sync_async import run

_SHOWN = 10


def circle_troubles(target: Executor) -> Iterator[Trouble]:
    circles = _circles(run(steps.waits_between_groups(target)))
    for circle in islice(circles, _SHOWN):
        links = "; ".join(map(_words, circle[:_SHOWN]))
        more = f"; and {len(circle) - _SHOWN:,} more" if circle[_SHOWN:] else ""
        advice = (
            f"Cancel one, as with `iii-pg jobs cancel {circle[0].job}`. Then give such children "
            "groups that their parents don't use."
        )
        yield "problem", f"jobs wait for each other in a circle: {links}{more}", advice
    if next(circles, None):
        yield "problem", "more jobs wait in circles", "Mend those above, and run doctor again."


def _circles(waits: list[GroupWait]) -> Iterator[list[GroupWait]]:
    """No two of them share a job."""
    fronts: dict[str, dict[str, GroupWait]] = {}
    for wait in waits:
        fronts.setdefault(wait.job, {})[wait.front] = wait
    while True:
        try:
            TopologicalSorter(fronts).prepare()
        except CycleError as error:
            # In its list, each job is waited for by the next.
            circle = [fronts[job][front] for job, front in pairwise(reversed(error.args[1]))]
        else:
            return
        yield circle
        for wait in circle:
            del fronts[wait.job]


def _words(wait: GroupWait) -> str:
    place = "at the front of" if wait.awaited == wait.front else f"behind {wait.front} in"
    group = f"group {quoted(wait.group)} of queue {quoted(wait.queue)}"
    return f"{wait.job} awaits {wait.awaited}, which is {place} {group}"
