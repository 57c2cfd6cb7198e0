"""The worker's round trip, `iii._exchange`: its arguments and its answer.

What is sent once a call is JSON with named keys, and keys that this release does not know are
ignored. Only the line for each claimed job is compact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from iii_pgqueue.codec import decode, dumps
from iii_pgqueue.db import effects
from iii_pgqueue.db.attempts import AttemptId, Failure, Fate
from iii_pgqueue.db.call import Executor, LongAnswerCall, array
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.sync_async import Op

Position: TypeAlias = Sequence[int]
"""A priority, and the `run_at` (in microseconds) and `seq` of a job that has it."""


class Want(NamedTuple):
    """What a worker asks of one queue. `worker/cursor.py` explains where it looks."""

    queue: str
    running: int
    """Its attempts there that have not ended."""
    room: int
    """How many more it could start."""
    since: int
    positions: list[Position]
    lowest_priority: int
    suspects_only: bool
    visible_seq: int = 0
    """Every job whose `seq` is up to this has committed, or never will, but for `unseen`."""
    unseen: dict[int, int] | None = None
    """Transactions that have long been open, each with a `seq` that its jobs are above."""


class ClaimedJob(NamedTuple):
    """A line of the answer, still as text."""

    id: str
    function: str
    """Its place among the functions that the worker declared, from 1."""
    attempt: str
    extras: str
    payload: str

    def details(self) -> dict[str, Any]:
        """`metadata`, `progress`, `has_steps`, `wait_step` and `wait_occurrence`, if it has any."""
        return decode(self.extras) or {}


@dataclass(slots=True)
class Claim:
    """What one queue answered."""

    queue: str
    worker: str
    jobs: list[ClaimedJob]
    size: int
    """The length of their lines."""
    micros: int
    """When their attempts began, by the database's clock."""
    limited: Literal["concurrency", "rate", "paused", "migration"] | None
    """What stopped the claim, if not a lack of jobs or of the worker's room."""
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
    """When the first group check that it left pending was made."""
    skipped: list[Position] | None
    """Where it passed due jobs that another transaction had locked."""
    grouping: str | None
    """The queue's group settings. When they change, jobs may be anywhere."""
    received: float = 0.0
    """When their attempts began, by this process's monotonic clock."""


@dataclass(slots=True)
class Answer:
    began: int
    newest_seq: int | None
    fates: list[Fate]
    """One for each of the report's failures."""
    claims: list[Claim]


@dataclass(slots=True)
class Report:
    """The attempts that have ended since the last exchange."""

    completed: list[str] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    failures: list[tuple[AttemptId, Failure]] = field(default_factory=list)


def exchange(
    target: Executor,
    worker: str,
    epoch: int,
    report: Report,
    wants: Sequence[Want],
    wait_ms: int = 1000,
) -> Op[Answer]:
    """`wants` must be sorted by queue, which is the order of the locks. It waits for each up to
    `wait_ms`.
    """
    results = ",".join([f'"{job}":{result}' for job, result in report.results.items()])
    failures = [failure.wire(attempt) for attempt, failure in report.failures]
    call = LongAnswerCall(
        "_exchange",
        worker,
        str(epoch),
        array(report.completed) if report.completed else None,
        f"{{{results}}}" if results else None,
        effects.encode(report.effects),
        dumps(failures) if failures else None,
        dumps([want._asdict() for want in wants]),
        str(wait_ms),
    )
    return parse((yield from target.call(call)), worker, wants)


def parse(text: str | None, worker: str, wants: Sequence[Want]) -> Answer:
    """A line of JSON, and then for each queue a line of JSON and its jobs' lines."""
    lines = (text or "").split("\n")
    claims = []
    at = 1
    for want in wants:
        summary = decode(lines[at])
        job_lines = lines[at + 1 : at + 1 + summary["got"]]
        claims.append(_claim(want.queue, worker, summary, job_lines))
        at += 1 + len(job_lines)
    head = decode(lines[0])
    return Answer(head.get("began", 0), head.get("newest_seq"), head.get("fates") or [], claims)


def _claim(queue: str, worker: str, summary: dict[str, Any], lines: list[str]) -> Claim:
    # JSON text has no raw tab. Columns after those that this release knows are ignored.
    columns = len(ClaimedJob._fields)
    return Claim(
        queue=queue,
        worker=worker,
        jobs=[tuple.__new__(ClaimedJob, line.split("\t")[:columns]) for line in lines],
        size=sum(map(len, lines)),
        micros=summary["micros"],
        limited=summary["limited"],
        wake_in=summary["wake_in"],
        timeout_ms=summary["timeout_ms"],
        poll_interval_ms=summary["poll_interval_ms"],
        concurrency=summary["concurrency"] or 0,
        rewinds=summary["rewinds"],
        snapshot=summary["snapshot"],
        last=summary["last"],
        arrivals=summary["arrivals"],
        resume=summary["resume"],
        skipped=summary.get("skipped"),
        grouping=summary.get("grouping"),
    )
