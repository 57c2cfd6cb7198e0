"""What `iii_pgqueue.testing` asks of the database."""

from __future__ import annotations

from collections.abc import Iterable

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import exchange
from iii_pgqueue.db.call import Call, Executor, array, ask
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.sync_async import Op


def enqueued(target: Executor, function_id: str | None) -> Op[list[JobRecord]]:
    return list(map(JobRecord.from_json, (yield from ask(target, "_enqueued", function_id))))


def reset(target: Executor) -> Op[object]:
    return ask(target, "_reset")


def queues_with_work(target: Executor, worker: str) -> Op[list[str]]:
    return ask(target, "_drain_queues", worker)


def claim(target: Executor, worker: str, want: exchange.Want) -> Op[exchange.Claim]:
    answer = yield from target.call(Call("_drain_claim", worker, dumps(want._asdict())))
    return exchange.parse(answer, worker, [want]).claims[0]


def skip_wait(target: Executor, worker: str, scheduled: bool, snoozed: Iterable[str]) -> Op[bool]:
    """Make the next retry due now or, with `scheduled`, any job. Says if there was one."""
    return ask(target, "_drain_skip_wait", worker, scheduled, array(snoozed))


def advance(target: Executor, most: float) -> Op[float]:
    """Let time pass until something comes due, `most` seconds at most. Returns those left."""
    return ask(target, "_drain_advance", most)
