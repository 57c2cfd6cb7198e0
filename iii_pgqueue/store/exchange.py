"""The worker's round trip, `iii._exchange`: its arguments and its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from iii_pgqueue.codec import decode, dumps
from iii_pgqueue.store import enqueue, state
from iii_pgqueue.store.call import Call

# A priority, and the run_at (in microseconds) and number of a job that has it.
Position: TypeAlias = Sequence[int]


class Want(NamedTuple):
    queue: str
    running: int
    room: int
    since: int
    lanes: list[Position]
    lowest: int
    suspects_only: bool


@dataclass(slots=True)
class Claim:
    """What one queue answered."""

    queue: str
    worker: str
    got: int
    limited: Literal["concurrency", "rate", "paused"] | None
    wake_in: float | None
    timeout_ms: int | None
    poll_interval_ms: int
    concurrency: int
    rewinds: int
    snapshot: str | None
    """`own xid:xmin:xmax:open xids`, if it looked for jobs."""
    last: Position | None
    """The last job taken, if it took all that it could."""
    arrivals: list[Position] | None
    resume: int | None
    """When the first knock that it left unanswered was made."""
    micros: int
    received: float = 0.0
    """When its attempts began, by the monotonic clock."""

    @property
    def moment(self) -> str:
        return str(self.micros)


@dataclass(slots=True)
class Answer:
    began: int
    newest: int | None
    fates: list[str] | None
    claims: list[tuple[Claim, list[str]]]
    """Each with its jobs' lines: id, function number, attempt, extras and payload, by tabs."""


def request(
    worker: str,
    epoch: str,
    wants: Sequence[Want],
    settled: int,
    completed: Sequence[str] = (),
    results: Mapping[str, str] | None = None,
    writes: state.Writes | None = None,
    children: list[enqueue.NewJob] | None = None,
    failures: Sequence[Sequence[str | None]] = (),
) -> Call:
    """`wants` must be sorted by queue, which is the order of the locks."""
    return Call(
        "_exchange",
        worker,
        epoch,
        _braced(completed),
        _braced([f'"{job}":{result}' for job, result in results.items()]) if results else None,
        state.deferred(writes) if writes else None,
        enqueue.deferred(children) if children else None,
        dumps(failures) if failures else None,
        dumps(wants),
        str(settled),
    )


def parse(text: str | None, worker: str, wants: Sequence[Want]) -> Answer:
    lines = (text or "").split("\n")
    claims = []
    at = 1
    for want in wants:
        claim = Claim(want.queue, worker, *decode(lines[at]))
        claims.append((claim, lines[at + 1 : at + 1 + claim.got]))
        at += 1 + claim.got
    began, newest, fates = decode(lines[0])
    return Answer(began, newest, fates, claims)


def _braced(items: Sequence[str]) -> str | None:
    return f"{{{','.join(items)}}}" if items else None
