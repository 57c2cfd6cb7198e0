"""Calls about one attempt. Each is fenced: it acts only while the job's row names the worker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import effects as db_effects
from iii_pgqueue.db.call import Call, Executor, array, ask
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.sync_async import Op

Fate: TypeAlias = Literal["retrying", "waiting", "dead", "cancelled", "gone"]
"""What became of a job whose attempt did not complete. `gone`: the claim was already lost."""

# A held cursor is run by COMMIT, and this one raises: so only we, who close it first, can commit.
GUARD = "declare iii_guard cursor with hold for select iii._refuse_commit()"
UNGUARD = "close iii_guard"
NO_GUARD = "34000"
"""The SQLSTATE of `UNGUARD` in a transaction that the handler began by itself."""


class AttemptId(NamedTuple):
    worker: str
    worker_name: str
    job: str
    claimed: int
    """When it began, in microseconds, which tells it from the job's other attempts."""


class Failure(NamedTuple):
    """How an attempt ended, if it did not complete."""

    outcome: str
    """`failed`, `rejected`, `timed_out` and `cancelled` spend an attempt. `snoozed`, `released`
    (not the job's fault) and `interrupted` (a lost connection) spend none."""
    summary: str | None = None
    detail: str | None = None
    seconds: float = 0.0
    """For an outcome that spends no attempt, the wait before the next run."""
    whole_queue: bool = False
    whole_group: bool = False

    def wire(self, attempt: AttemptId) -> dict[str, object]:
        return {"job": attempt.job, "claimed": attempt.claimed, **self._asdict()}


def begin_call(attempt: AttemptId, effects: Effects | None, stalls_loop: bool) -> Call:
    """The first statement of a job's own transaction. It brings what was buffered so far."""
    buffered = db_effects.encode(effects)
    return Call("_begin_attempt", attempt.worker, attempt.job, buffered, str(stalls_loop))


def complete_call(
    attempt: AttemptId,
    result: str | None,
    effects: Effects | None,
    lock_timeout_ms: int | None = None,
) -> Call:
    """Completes the job apart from any exchange."""
    return Call(
        "_complete_job",
        *(attempt.worker, attempt.worker_name, attempt.job),
        result and f'{{"{attempt.job}":{result}}}',
        db_effects.encode(effects),
        None if lock_timeout_ms is None else str(lock_timeout_ms),
    )


def shorten_lock_timeout_call() -> Call:
    return Call("_shorten_lock_timeout")


def end(target: Executor, attempt: AttemptId, failure: Failure) -> Op[Fate]:
    """Record a failure apart from any exchange."""
    call = Call("_end_attempt", attempt.worker, attempt.worker_name, dumps(failure.wire(attempt)))
    return (yield from target.call(call))  # type: ignore[return-value]


def revoke(target: Executor, attempt: AttemptId, outcome: str) -> Op[object]:
    """End the attempt's transaction, and take away its right to commit."""
    return ask(target, "_revoke_attempt", attempt.worker, attempt.job, attempt.claimed, outcome)


def cancelled_among(target: Executor, worker: str, jobs: Iterable[str]) -> Op[list[str]]:
    return ask(target, "_cancelled_among", worker, array(jobs))


def read_step_call(attempt: AttemptId, step: str) -> Call:
    return Call("_read_step", attempt.worker, attempt.job, step)


def record_step_call(attempt: AttemptId, step: str, value: str) -> Call:
    return Call("_record_step", attempt.worker, attempt.job, step, value)


def record_progress_call(attempt: AttemptId, value: str) -> Call:
    return Call("_record_progress", attempt.worker, attempt.job, value)


def outlives_its_attempt(call: Call) -> bool:
    """Whether the call commits by itself, and so is kept if the attempt fails."""
    return call.routine in ("_record_step", "_record_progress")
