"""What handlers have asked for, and the database has yet to be sent."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import enqueue, state
from iii_pgqueue.db.call import Call, Executor
from iii_pgqueue.db.enqueue import NewJob
from iii_pgqueue.db.state import Increment, StateKey
from iii_pgqueue.sync_async import Op


class Effects:
    """What `iii._apply_effects` makes in one transaction."""

    __slots__ = ("increments", "jobs", "records", "size", "writes")

    def __init__(self) -> None:
        self.writes: dict[StateKey, tuple[str | None, str | None]] = {}
        """For each key, the writing job and the value."""
        self.increments: dict[StateKey, list[Increment]] = {}
        """They come after the key's write, if it has one."""
        self.jobs: list[NewJob] = []
        self.records: dict[str, list[str]] = {}
        """JSON objects, by the list that they belong in. See `steps.py`."""
        self.size = 0
        """Roughly, in bytes. It is 0 only if there are none."""

    def write(self, key: StateKey, job: str | None, value: str | None) -> None:
        self.writes[key] = job, value
        if self.increments:
            self.increments.pop(key, None)
        self.size += len(value or "") + 100

    def increment(self, key: StateKey, increment: Increment) -> None:
        """Those of one number are summed, so that a batch of jobs updates it once."""
        earlier = self.increments.setdefault(key, [])
        for n, each in enumerate(earlier):
            if each.path == increment.path:
                earlier[n] = increment._replace(by=each.by + increment.by)
                return
        earlier.append(increment)
        self.size += 100

    def add_jobs(self, jobs: Sequence[NewJob]) -> None:
        self.jobs += jobs
        for job in jobs:
            self.size += job.size

    def add(self, kind: str, record: str) -> None:
        self.records.setdefault(kind, []).append(record)
        self.size += len(record)

    def extend(self, later: Effects) -> None:
        size = self.size + later.size
        if self.increments:
            for key in later.writes:
                self.increments.pop(key, None)
        self.writes.update(later.writes)
        self.jobs += later.jobs
        if later.increments:
            for key, increments in later.increments.items():
                for increment in increments:
                    self.increment(key, increment)
        if later.records:
            for kind, records in later.records.items():
                self.records.setdefault(kind, []).extend(records)
        self.size = size


def encode(effects: Effects | None) -> str | None:
    if effects is None or not effects.size:
        return None
    parts = [f'"{kind}":[{",".join(records)}]' for kind, records in effects.records.items()]
    if effects.writes:
        parts.append(f'"writes":{state.as_effects(effects.writes)}')
    if effects.increments:
        parts.append(f'"increments":{state.increments_as_effects(effects.increments)}')
    if effects.jobs:
        parts.append(f'"jobs":{enqueue.as_effects(effects.jobs)}')
    return f"{{{','.join(parts)}}}"


def apply(target: Executor, effects: Effects) -> Op[object]:
    return target.call(Call("_apply_effects_now", encode(effects)))


def describe(effects: Effects | None, most: int) -> list[str]:
    """Words for the first few."""
    if effects is None:
        return []
    keys = map(describe_key, chain(effects.writes, effects.increments))
    return list(islice(chain(keys, map(describe_job, effects.jobs)), most))


def describe_key(key: StateKey) -> str:
    return f"the write of state key {dumps(key[0])} {dumps(key[1])}"


def describe_job(job: NewJob) -> str:
    return f"the enqueue of {dumps(job.kind.function_id)}"
