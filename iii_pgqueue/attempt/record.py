"""An attempt's state, and where its effects go.

Effects are buffered, to ride in the worker's next exchange. An attempt that needs a transaction
of its own moves its buffer there, and from then on writes straight to it.
"""

from __future__ import annotations

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from iii_pgqueue import codec
from iii_pgqueue.attempt.lent import OVERLAP
from iii_pgqueue.attempt.transaction import Transaction
from iii_pgqueue.errors import DatabaseUnavailable, Revoked, TransactionError
from iii_pgqueue.registry import Handler, Registry
from iii_pgqueue.steps import Await, Op, Sleep, StallsLoop
from iii_pgqueue.store import enqueue, state
from iii_pgqueue.store.call import Call
from iii_pgqueue.store.enqueue import NewJob
from iii_pgqueue.store.exchange import Claim
from iii_pgqueue.store.state import Place

if TYPE_CHECKING:
    from iii_pgqueue.attempt.job import Job

T = TypeVar("T")

_BUFFER_BYTES = 4 * 2**20
_REASONS = {
    "timed_out": "the attempt timed out",
    "cancelled": "the job was cancelled",
    "released": "the worker gave the job up",
}

current: ContextVar[Attempt | None] = ContextVar("iii_attempt", default=None)
# What a forked process buffered would never be committed, so it acts as if outside a job.
os.register_at_fork(after_in_child=lambda: current.set(None))
_lock = threading.Lock()


class Failure(NamedTuple):
    """How an attempt ended, if it did not complete. See `iii._fail`."""

    outcome: str
    summary: str | None = None
    detail: str | None = None
    seconds: float = 0.0
    whole_queue: bool = False


class Desk(Protocol):
    """What an attempt needs from whoever claimed it."""

    url: str
    registry: Registry
    worker_name: str
    stopping: bool
    group_fields: Mapping[str, str | None]
    """For each known queue, the payload field that a job must have."""
    caller: Context | None
    """The test's context variables, if `testing.drain` runs the attempts in its thread."""

    def call(self, call: Call) -> Op[str | None]:
        """Run a call outside the job's transaction."""

    def read(self, place: Place) -> Op[str | None]:
        """A key's committed value."""

    def transaction(self, attempt: Attempt) -> Transaction: ...


class Attempt:
    # Most attempts never change these, and so don't pay to set them.
    revoked: str | None = None
    """The outcome that it must end with."""
    revoked_at = math.inf
    on_revoke: Callable[[], object] | None = None
    ended = False
    succeeded = False
    """From then on, what the handler left running acts as if outside a job."""
    settled = False
    """Whether the database knows how it ended."""
    result: str | None = None
    failure: Failure | None = None
    error: BaseException | None = None
    transaction: Transaction | None = None
    stalls_loop = False
    writes: dict[Place, tuple[str | None, str | None]] | None = None
    children: list[NewJob] | None = None
    buffered = 0
    seen: tuple[Place, str | None] | None = None
    """The last key that it read."""
    job: Job | None = None
    resources: ExitStack | None = None
    _opened: Future[None] | None = None
    _waits = 0

    def __init__(
        self,
        desk: Desk,
        claim: Claim,
        handler: Handler,
        id: str,
        number: str,
        extras: str,
        payload: str,
        deadline: float,
    ) -> None:
        self.desk = desk
        self.claim = claim
        self.handler = handler
        self.id = id
        self.number = number
        self.extras = extras
        self.payload = payload
        self.deadline = deadline

    def revoke(self, outcome: str) -> None:
        """Take away the right to commit. Any thread may call this."""
        if self.revoked is None:
            self.revoked, self.revoked_at = outcome, time.monotonic()
            if self.on_revoke is not None:
                self.on_revoke()

    def check(self) -> None:
        if self.revoked is not None or self.ended:
            raise Revoked(_REASONS.get(self.revoked or "", "the attempt has ended"))

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Stop the clock: waiting for a connection is not the job's doing."""
        with _lock:
            if not self._waits:
                self._time_left, self.deadline = self.deadline - time.monotonic(), math.inf
            self._waits += 1
        try:
            yield
        finally:
            with _lock:
                self._waits -= 1
                if not self._waits:
                    self.deadline = time.monotonic() + self._time_left

    def enter(self, resource: AbstractContextManager[T]) -> T:
        """Hold a resource until the handler ends. It is left before the commit."""
        self.resources = self.resources or ExitStack()
        return self.resources.enter_context(resource)

    def read(self, place: Place, again: bool = True) -> Op[str | None]:
        """A key as this attempt sees it. Unless `again`, a value just read will do."""
        if self._opened is not None:
            return (yield from state.read(self, [place]))[0]
        if self.writes and place in self.writes:
            return self.writes[place][1]
        if not again and self.seen and self.seen[0] == place:
            return self.seen[1]
        value = yield from self.patiently(lambda: self.desk.read(place))
        self.seen = place, value
        return value

    def buffer_write(self, place: Place, value: str | None) -> bool:
        """Buffer a state write, if that is possible."""
        if not self._has_room(len(value or "") + 100):
            return False
        if self.writes is None:
            self.writes = {}
        self.writes[place] = self.id, value
        return True

    def buffer_jobs(self, jobs: Sequence[NewJob]) -> bool:
        """Buffer jobs of one kind, unless the database may refuse them: the caller must hear."""
        fields, queue = self.desk.group_fields, jobs[0][0][0]
        if queue not in fields:
            return False
        if (field := fields[queue]) is not None:
            for job in jobs:
                payload = codec.decode(job[2])
                group = payload.get(field) if type(payload) is dict else None
                if not isinstance(group, str | int) or len(str(group)) > 128:
                    return False
        size = 0
        for job in jobs:
            size += len(job[2]) + len(job[4]) + 100
        if not self._has_room(size):
            return False
        if self.children is None:
            self.children = []
        self.children += jobs
        return True

    def _has_room(self, size: int) -> bool:
        self.check()
        if self._opened is not None or self.buffered + size > _BUFFER_BYTES:
            return False
        self.buffered += size
        return True

    def effects(self) -> tuple[str | None, str | None]:
        return state.deferred(self.writes or {}), enqueue.deferred(self.children or [])

    def finish_call(self, patience_ms: int | None = None) -> Call:
        results = self.result and f'{{"{self.id}":{self.result}}}'
        patience = None if patience_ms is None else str(patience_ms)
        who = self.claim.worker, self.desk.worker_name
        return Call("_finish", *who, self.id, results, *self.effects(), patience)

    def failure_arguments(self, failure: Failure) -> list[str | None]:
        """What `iii._fail` takes after the worker."""
        outcome, summary, detail, seconds, whole_queue = failure
        return [
            self.id,
            self.claim.moment,
            outcome,
            summary,
            detail,
            str(seconds),
            str(whole_queue),
        ]

    def call(self, call: Call) -> Op[str | None]:
        """Run a call in the job's transaction."""
        transaction = yield from self.join()
        return (yield from transaction.call(call))

    def join(self) -> Op[Transaction]:
        """The job's transaction, opened if need be."""
        self.check()
        with _lock:
            opened, first = self._opened or Future(), self._opened is None
            self._opened = opened
        stalls = yield StallsLoop()
        if first:
            opened.set_running_or_notify_cancel()  # so that no waiter can cancel it
            try:
                yield from self.patiently(self._begin)
            except BaseException as error:
                opened.set_exception(error)
                raise
            opened.set_result(None)
        elif opened.done():
            opened.result()
        elif stalls:
            raise TransactionError(OVERLAP)
        else:
            yield Await(opened)
        assert self.transaction is not None
        if stalls and not self.stalls_loop:
            # The lock's holder may be a task that can't go on until this call returns.
            self.stalls_loop = True
            yield from self.transaction.call(Call("_be_impatient"))
        return self.transaction

    def _begin(self) -> Op[None]:
        if self.transaction is not None:
            yield from self.transaction.close()
        self.transaction = self.desk.transaction(self)
        self.stalls_loop = yield StallsLoop()
        first = Call("_begin", self.claim.worker, self.id, *self.effects(), str(self.stalls_loop))
        try:
            with self.untimed():
                yield from self.transaction.connect()
            yield from self.transaction.begin(first)
        finally:
            if self.ended:  # a task that the handler left behind
                yield from self.transaction.close()
        self.check()
        self.writes = self.children = None

    def patiently(self, operation: Callable[[], Op[T]]) -> Op[T]:
        """Repeat an operation until there is a connection for it. The outage is not timed."""
        pause = 0.05
        while True:
            self.check()
            began = time.monotonic()
            try:
                return (yield from operation())
            except DatabaseUnavailable:
                if (yield StallsLoop()):
                    self.revoked = self.revoked or "released"
                    raise
            self.deadline += time.monotonic() - began
            with self.untimed():
                yield Sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 1.0)
