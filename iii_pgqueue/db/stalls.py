"""What keeps jobs and workers from getting on: locks' holders, and what the workers say."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from iii_pgqueue.codec import dumps
from iii_pgqueue.db.attempts import AttemptId
from iii_pgqueue.db.call import Call, Executor, array, ask
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import IIIError
from iii_pgqueue.sync_async import Op


class LockWait(NamedTuple):
    holder: str
    """A job or a session, in words."""
    transaction: str | None
    """Tells the holder's transaction from its next."""
    relation: str | None


class ClaimLock(NamedTuple):
    holder: str
    session: int | None
    what: str
    queue: str | None
    """None if it stops every queue."""


class LeftWaiting(NamedTuple):
    functions: list[str]
    """Those of due jobs that no live worker of the queue has."""
    held_groups: int
    holders: list[str]
    """The open transactions that keep due jobs from being claimed, in words."""


def lock_waits(target: Executor, worker: str, jobs: Iterable[str]) -> Op[dict[str, LockWait]]:
    """Those of the worker's jobs that are waiting for a lock just now."""
    answer = yield from ask(target, "_lock_waits", worker, array(jobs))
    return {job: LockWait(**wait) for job, wait in answer.items()}


def claim_locks(target: Executor, queues: Iterable[str] = ()) -> Op[list[ClaimLock]]:
    answer = yield from ask(target, "_claim_locks", dumps(list(queues)))
    return [ClaimLock(**lock) for lock in answer]


def left_waiting(target: Executor, worker: str) -> Op[dict[str, LeftWaiting]]:
    answer = yield from ask(target, "_left_waiting", worker)
    return {queue: LeftWaiting(**left) for queue, left in answer.items()}


def troubles(target: Executor, supervisor: str | None = None) -> Op[list[dict[str, Any]]]:
    return ask(target, "_report_troubles", supervisor)


class Recording:
    """Runs the calls that end one attempt, waiting only `lock_timeout_ms` for any lock.

    `meanwhile` is called while the server works, which is the only time to see what it waits for.
    """

    def __init__(
        self, pool: Pool, attempt: AttemptId, lock_timeout_ms: int, meanwhile: Callable[[], object]
    ) -> None:
        self._pool = pool
        self._first = Call("_begin_recording", attempt.worker, attempt.job, str(lock_timeout_ms))
        self._meanwhile = meanwhile

    def call(self, call: Call) -> Op[str | None]:
        connection = yield from self._pool.acquire()
        try:
            yield from connection.send([BEGIN, self._first, call, "commit"], self._pool.timeout)
            self._meanwhile()
            return (yield from connection.receive())[2]
        except IIIError:
            if not connection.broken:
                yield from connection.batch(["rollback"], self._pool.timeout)
            raise
        finally:
            self._pool.release(connection)
