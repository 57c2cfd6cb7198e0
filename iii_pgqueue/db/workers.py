"""Workers' rows: joining, heartbeats and leaving."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import schema
from iii_pgqueue.db.attempts import RetryOptions
from iii_pgqueue.db.call import Executor, array, ask
from iii_pgqueue.sync_async import Op


@dataclass(frozen=True, slots=True)
class Declaration:
    """What a worker tells the database about itself."""

    id: str
    supervisor: str
    """The id of whoever sends its heartbeats."""
    name: str
    queues: Sequence[str]
    functions: Sequence[str]
    schedules: Sequence[str] = ()
    retry_options: Mapping[str, RetryOptions] = field(default_factory=dict)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)


class HeartbeatAnswer(NamedTuple):
    pids: dict[str, int]
    """The process of each of the supervisor's own workers."""
    silent: dict[str, str]
    """The name of each worker that has not been heard from in time."""
    half_removed: dict[str, str]
    """Likewise for each that is gone, but some of whose jobs were locked when it was removed."""
    suspects: int
    """Jobs that wait for a process of their own, and that this supervisor could run."""


def declare(target: Executor, worker: Declaration, joining: bool) -> Op[object]:
    """Add the worker or, unless it is `joining`, only update what it serves."""
    row = asdict(worker) | {"protocol": schema.PROTOCOL}
    return ask(target, "_declare_worker", dumps(row), joining)


def rejoin(target: Executor, worker: str, epoch: int, held: Mapping[str, int]) -> Op[object]:
    """Void the worker's calls in flight, and free its claims but for `held`: job, when claimed."""
    return ask(target, "_rejoin_worker", worker, epoch, dumps(held))


class TakenBack(NamedTuple):
    jobs: int
    dead: list[dict[str, Any]]
    """Those that this made dead letters: id, queue, function_id, attempt, outcome and summary."""


def remove(
    target: Executor, worker: str, cause: str | None = None, overdue: bool = False
) -> Op[TakenBack]:
    """Take back the worker's jobs. A `cause` says how its process died."""
    answer = yield from ask(target, "_remove_worker", worker, cause, overdue)
    return TakenBack(answer["jobs"], answer["dead"])


def heartbeat(
    target: Executor, supervisor: str, pids: Iterable[int], silence: float
) -> Op[HeartbeatAnswer]:
    answer = yield from ask(target, "_heartbeat", supervisor, array(pids), silence)
    return HeartbeatAnswer(
        {str(each["id"]): each["pid"] for each in answer["own"]},
        {str(each["id"]): each["name"] for each in answer["silent"] if not each["tried"]},
        {str(each["id"]): each["name"] for each in answer["silent"] if each["tried"]},
        answer["suspects"],
    )


def set_status(target: Executor, worker: str, status: Mapping[str, object]) -> Op[object]:
    return ask(target, "_set_worker_status", worker, dumps(status))


def has_work(target: Executor, worker: str) -> Op[bool]:
    """Whether a burst worker should stay."""
    return ask(target, "_has_work", worker)
