"""Calls about one attempt. Each is fenced: it acts only while the job's row names the worker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias, TypedDict

from iii_pgqueue.codec import dumps
from iii_pgqueue.db import effects as db_effects
from iii_pgqueue.db.call import Call, Executor, array, ask
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.sync_async import Op

Fate: TypeAlias = Literal["retrying", "waiting", "suspended", "dead", "cancelled", "gone"]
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
    (not the job's fault) and `interrupted` (a lost connection) spend none, and nor does
    `suspended`, the one outcome whose effects commit."""
    summary: str | None = None
    detail: str | None = None
    seconds: float = 0.0
    """For an outcome that spends no attempt, the wait before the next run."""
    whole_queue: bool = False
    retry_in: float | None = None
    """For an outcome that spends one, the wait in place of the queue's backoff."""
    rolled_back: str | None = None
    """Words for the state writes and the enqueues that it had made."""
    wait: tuple[str, int] | None = None
    """The name and occurrence of the step that it is suspended in."""
    whole_group: bool = False

    def wire(self, attempt: AttemptId) -> dict[str, object]:
        return {"job": attempt.job, "claimed": attempt.claimed, **self._asdict()}


class RetryOptions(TypedDict, total=False):
    """A function's own, which the database must know since they hold for crashes too."""

    max_retries: int
    backoff_ms: int
    on_dead: tuple[str, str]


def begin_call(attempt: AttemptId, effects: Effects | None, fresh: bool) -> Call:
    """The first statement of a job's own transaction. It brings what was buffered so far."""
    buffered = db_effects.encode(effects)
    return Call("_begin_attempt", attempt.worker, attempt.job, buffered, str(fresh))


def transaction_effects_call() -> Call:
    """See `iii._transaction_effects`."""
    return Call("_transaction_effects")


def complete_call(
    attempt: AttemptId,
    result: str | None,
    effects: Effects | None,
) -> Call:
    """Completes the job apart from any exchange."""
    return Call(
        "_complete_job",
        *(attempt.worker, attempt.worker_name, attempt.job),
        result and f'{{"{attempt.job}":{result}}}',
        db_effects.encode(effects),
    )


def end_call(
    attempt: AttemptId,
    failure: Failure,
    effects: Effects | None = None,
) -> Call:
    """Records a failure apart from any exchange. `effects` are for a suspension."""
    return Call(
        "_end_attempt_alone",
        *(attempt.worker, attempt.worker_name, dumps(failure.wire(attempt))),
        db_effects.encode(effects),
    )


def end(target: Executor, attempt: AttemptId, failure: Failure) -> Op[Fate]:
    call = end_call(attempt, failure)
    return (yield from target.call(call))  # type: ignore[return-value]


def revoke(target: Executor, attempt: AttemptId, outcome: str) -> Op[object]:
    """End the attempt's transaction, and take away its right to commit."""
    return ask(target, "_revoke_attempt", attempt.worker, attempt.job, attempt.claimed, outcome)


def cancelled_among(target: Executor, worker: str, jobs: Iterable[str]) -> Op[list[str]]:
    return ask(target, "_cancelled_among", worker, array(jobs))


def record_progress_call(attempt: AttemptId, value: str) -> Call:
    return Call("_record_progress", attempt.worker, attempt.job, value)


def outlives_its_attempt(call: Call) -> bool:
    """Whether the call commits by itself, and so is kept if the attempt fails."""
    return call.routine in ("_commit_steps", "_record_progress")
