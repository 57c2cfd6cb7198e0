"""A job's steps, the children and signals that they wait for, and their forms on the wire."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import effects as db_effects
from iii_pgqueue.db.attempts import AttemptId
from iii_pgqueue.db.call import Call, Executor, ask
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op

Kind: TypeAlias = Literal["once", "call", "gather", "sleep", "wait_for"]

ALREADY_RECORDED = "23505"
"""The SQLSTATE of a step's commit that is sent again after it had gone through."""


class StepId(NamedTuple):
    name: str
    occurrence: int = 1


class Child(NamedTuple):
    id: str
    function_id: str
    status: str | None
    """None until it has ended."""
    result: str | None
    error: str | None


class RecordedStep(NamedTuple):
    id: StepId
    kind: Kind
    over: bool
    value: str | None
    error: dict[str, Any] | None
    final: bool
    total: int | None
    child: Child | None
    """That of a `call`."""
    left_out: bool
    """Whether `value` and `child` were left out, as they are when a job's steps are large."""


class GroupWait(NamedTuple):
    """A job at the front of its FIFO group awaits one in a group whose front job is suspended."""

    job: str
    awaited: str
    """Its child, or a deeper descendant."""
    queue: str
    group: str
    front: str
    """It may be `awaited` itself."""


class StepCommit(NamedTuple):
    """Steps of one attempt, and the effects that commit with them."""

    attempt: AttemptId
    effects: Effects


def add_value(effects: Effects, job: str, name: str, value: str) -> None:
    effects.add("steps", f'{{"job":"{job}","name":{dumps(name)},"value":{value}}}')


def add_failure(effects: Effects, job: str, name: str, error: dict[str, Any]) -> None:
    effects.add("steps", dumps({"job": job, "name": name, "error": error}))


def add_wait(
    effects: Effects,
    job: str,
    step: StepId,
    kind: Kind,
    until: float | datetime | None = None,
    total: int | None = None,
) -> None:
    """`until` is a time, or seconds from now by the database's clock. `total` counts children."""
    record = {"job": job, "kind": kind, "total": total, **step._asdict()}
    record["until" if isinstance(until, datetime) else "seconds"] = until
    effects.add("steps", dumps({key: value for key, value in record.items() if value is not None}))


def add_children(effects: Effects, job: str, step: str, first: int, ids: Iterable[str]) -> None:
    """Have a step await jobs that are among the same effects, from position `first` on."""
    children = {"job": job, "step": step, "first": first, "ids": ",".join(ids)}
    effects.add("children", dumps(children))


def make_final(effects: Effects, job: str, step: StepId, failed_children: int) -> None:
    effects.add("final", dumps({"job": job, "failed_children": failed_children, **step._asdict()}))


def commit_call(commits: Sequence[StepCommit], lock_timeout_ms: int | None = None) -> Call:
    """Commits all of them, or raises. They are of one worker."""
    together = commits[0].effects
    if len(commits) > 1:
        together = Effects()
        for commit in commits:
            together.extend(commit.effects)
    return Call(
        "_commit_steps",
        commits[0].attempt.worker,
        dumps({attempt.job: attempt.claimed for attempt, _ in commits}),
        db_effects.encode(together),
        None if lock_timeout_ms is None else str(lock_timeout_ms),
    )


def read(target: Executor, job: str, only: StepId | None = None) -> Op[list[RecordedStep]]:
    """The job's steps, oldest first."""
    return _parse((yield from ask(target, "_read_steps", job, *(only or (None, None)))))


def read_children(target: Executor, job: str, step: str, first: int) -> Op[list[Child]]:
    """A page of a step's children, from position `first` on."""
    return list(map(Child._make, (yield from ask(target, "_read_children", job, step, first))))


def take_signal(
    target: Executor, attempt: AttemptId, step: StepId, effects: Effects | None
) -> Op[RecordedStep]:
    """End a `wait_for` if that is possible. `effects` record it, the first time."""
    claims, new = dumps({attempt.job: attempt.claimed}), db_effects.encode(effects)
    rows = yield from ask(target, "_take_signal", attempt.worker, claims, new, attempt.job, *step)
    return _parse(rows)[0]


def send_signal(
    target: Executor,
    receipt: str,
    name: str,
    data: str,
    dedupe_key: str | None,
    actor: str | None = None,
) -> Op[bool]:
    """With an `actor`, it is an operator's action, which the audit log records."""
    what = receipt, name, data, dedupe_key
    call = Call("_send_signal", *what) if actor is None else Call("_signal_as", *what, actor)
    answer = yield from target.call(call)
    if answer == "unknown":
        raise InvalidInput(
            f"there is no job {receipt}: it has expired, never existed or is not committed"
        )
    return answer == "sent"


def answer_wait(
    target: Executor, receipt: str, name: str, occurrence: int, data: str, actor: str
) -> Op[str | None]:
    """Signal one `wait_for`, and no later one. The answer is `sent`, `late` or `duplicate`."""
    return target.call(Call("_answer_wait", receipt, name, str(occurrence), data, actor))


def waits_between_groups(target: Executor) -> Op[list[GroupWait]]:
    return list(map(GroupWait._make, (yield from ask(target, "_waits_between_groups"))))


def _parse(rows: list[dict[str, Any]]) -> list[RecordedStep]:
    return [
        RecordedStep(
            id=StepId(row["name"], row["occurrence"]),
            kind=row["kind"],
            over=row["over"],
            value=row["value"],
            error=row["error"],
            final=row["final"],
            total=row["total"],
            child=row["child"] and Child._make(row["child"]),
            left_out=row["left_out"],
        )
        for row in rows
    ]
