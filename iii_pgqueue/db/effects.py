"""What handlers have asked for, and the database has yet to be sent."""

from __future__ import annotations

from collections.abc import Sequence

from iii_pgqueue.db import enqueue, state
from iii_pgqueue.db.enqueue import NewJob
from iii_pgqueue.db.state import StateKey


class Effects:
    """State writes and new jobs, which `iii._apply_effects` makes in one transaction."""

    __slots__ = ("jobs", "size", "writes")

    def __init__(self) -> None:
        self.writes: dict[StateKey, tuple[str | None, str | None]] = {}
        """For each key, the writing job and the value."""
        self.jobs: list[NewJob] = []
        self.size = 0
        """Roughly, in bytes. It is 0 only if there are none."""

    def write(self, key: StateKey, job: str, value: str | None) -> None:
        self.writes[key] = job, value
        self.size += len(value or "") + 100

    def add_jobs(self, jobs: Sequence[NewJob]) -> None:
        self.jobs += jobs
        for job in jobs:
            self.size += job.size

    def extend(self, later: Effects) -> None:
        self.writes.update(later.writes)
        self.jobs += later.jobs
        self.size += later.size


def encode(effects: Effects | None) -> str | None:
    if effects is None or not effects.size:
        return None
    parts = []
    if effects.writes:
        parts.append(f'"writes":{state.as_effects(effects.writes)}')
    if effects.jobs:
        parts.append(f'"jobs":{enqueue.as_effects(effects.jobs)}')
    return f"{{{','.join(parts)}}}"
