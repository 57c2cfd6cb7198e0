"""One run of a handler, from its claim until the database has recorded how it ended.

Its effects are buffered, to ride in the worker's next exchange. An attempt that needs a transaction
of its own moves the buffer there, and from then on writes straight to it.

Threads: the handler's own thread or task writes everything, but for two fields. Any thread may
call `revoke`, and whoever reports an `ended` attempt makes it `recorded`.
"""

from __future__ import annotations

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from iii_pgqueue import codec
from iii_pgqueue.attempt.connections import NeedsConnection
from iii_pgqueue.attempt.handler import Handler
from iii_pgqueue.attempt.opening import Opening
from iii_pgqueue.attempt.participant import Participant
from iii_pgqueue.attempt.transaction import Transaction
from iii_pgqueue.db import attempts, state
from iii_pgqueue.db import effects as db_effects
from iii_pgqueue.db.attempts import AttemptId, Failure
from iii_pgqueue.db.call import LOCK_FAILURES, Call, is_setup_fault, is_transient
from iii_pgqueue.db.effects import Effects, describe, describe_job, describe_key
from iii_pgqueue.db.enqueue import NewJob
from iii_pgqueue.db.exchange import Claim, ClaimedJob
from iii_pgqueue.db.session_settings import Values
from iii_pgqueue.db.state import Increment, StateKey
from iii_pgqueue.db.steps import StepCommit
from iii_pgqueue.errors import DatabaseError, DatabaseUnavailable, Revoked, TransactionError
from iii_pgqueue.sync_async import Op, Sleep, StallsLoop

T = TypeVar("T")

State: TypeAlias = Literal["running", "returned", "ended", "recorded"]
"""An attempt goes through these in order, and may skip some.

running   its hooks or its handler are running, and may have effects
returned  they are done, and its own transaction, if any, is being committed or rolled back
ended     its outcome is known: `failure`, or else `result` and `effects`
recorded  the database has that outcome
"""

Along: TypeAlias = Callable[[Transaction], Sequence[str]]
"""Gives statements for the start of a transaction that has its connection."""

_BUFFER_BYTES = 4 * 2**20
_MOST_NOTED = 10
# Well within the shortest time after which a silent worker loses its claims.
_FRESH_SECONDS = 0.2
_REASONS = {
    "timed_out": "the attempt timed out",
    "cancelled": "the job was cancelled",
    "released": "the worker gave the job up",
}

current: ContextVar[Attempt | None] = ContextVar("iii_attempt", default=None)
# What a forked process buffered would never be committed, so it acts as if outside a job.
os.register_at_fork(after_in_child=lambda: current.set(None))
_lock = threading.Lock()


class Revocation(NamedTuple):
    """The loss of an attempt's right to commit."""

    outcome: str
    """The one that it must end with."""
    at: float
    cause: str | None = None


class Waiting(NamedTuple):
    reason: str
    since: float
    """By the monotonic clock."""


class Declared(Protocol):
    """The `Registry` of the client whose job this is, as far as an attempt needs it."""

    immediate: bool
    handlers: dict[str, Handler]


class AttemptContext(Protocol):
    """What an attempt needs from whoever claimed it: a worker, or `testing.drain`."""

    url: str
    worker_name: str
    stopping: bool
    group_fields: Mapping[str, str | None]
    """For each known queue, the payload field that a job must have."""
    resources: Any
    """What the application's lifespan yielded."""
    caller: Context | None
    """The test's context variables, if `testing.drain` runs the attempts in its thread."""

    @property
    def registry(self) -> Declared: ...

    def call(self, call: Call) -> Op[str | None]:
        """Run a call outside the job's transaction."""

    def call_for(self, attempt: Attempt, call: Call) -> Op[str | None]:
        """Likewise, for a call that may wait for a lock, and so must leave others a connection."""

    def read(self, key: StateKey) -> Op[str | None]:
        """A key's committed value."""

    def commit_steps(self, commit: StepCommit) -> Op[object]:
        """Try once, perhaps in one commit with other attempts' steps."""

    def transaction(self, attempt: Attempt) -> Transaction: ...

    def connect(self, attempt: Attempt, user: NeedsConnection) -> Op[None]:
        """Wait for the attempt's turn, and connect."""


class Attempt:
    # Most attempts never change these, and so don't pay to set them.
    state: State = "running"
    revoked: Revocation | None = None
    on_revoke: Callable[[], object] | None = None
    result: str | None = None
    failure: Failure | None = None
    error: BaseException | None = None
    not_retried = False
    """Whether the handler's error is none of its `retry_on`."""
    halt: BaseException | None = None
    """What any further step or effect raises: a wait has begun, or the attempt can't commit."""
    effects: Effects | None = None
    buffered = 0
    """How many effects it has buffered since its last commit."""
    sent: tuple[str, ...] = ()
    """Words for a few of the effects that are in its transaction."""
    on_use: Callable[[], None] | None = None
    """Called for each use of its effects or its connection."""
    transaction: Transaction | None = None
    job: Any = None
    steps: Any = None
    """Its `Job` and its `Steps`, made on first use."""
    held: ExitStack | None = None
    """What `enter` has entered."""
    waiting: Waiting | None = None
    """Set while it can't get on for a reason of ours. Other threads read it, to report that."""
    participants: tuple[Participant, ...] = ()
    _last_read: tuple[StateKey, str | None] | None = None
    _opened: Opening | None = None
    _untimed_waits = 0

    def __init__(
        self,
        context: AttemptContext,
        claim: Claim,
        claimed: ClaimedJob,
        handler: Handler,
        deadline: float,
    ) -> None:
        self.context = context
        self.claim = claim
        self.claimed = claimed
        self.id = claimed.id
        self.handler = handler
        self.deadline = deadline

    @property
    def attempt_id(self) -> AttemptId:
        return AttemptId(self.claim.worker, self.context.worker_name, self.id, self.claim.micros)

    @property
    def succeeded(self) -> bool:
        """From then on, what the handler left running acts as if outside a job."""
        return self.state in ("ended", "recorded") and self.failure is None

    def add_participant(self, participant: Participant) -> None:
        self.participants += (participant,)

    def revoke(self, outcome: str, cause: str | None = None) -> None:
        """Take away the right to commit, and interrupt an async handler."""
        if self.revoked is None:
            self.revoked = Revocation(outcome, time.monotonic(), cause)
            if self.on_revoke is not None:
                self.on_revoke()

    def give_up(self, outcome: str, cause: str | None = None) -> None:
        """`revoke`, from the handler's own thread, which needs no interrupting."""
        self.revoked = self.revoked or Revocation(outcome, time.monotonic(), cause)

    def check(self) -> None:
        """Raise unless the attempt may still have effects."""
        if self.revoked is not None:
            raise Revoked(_REASONS[self.revoked.outcome])
        if self.state != "running":
            raise Revoked("the attempt has ended")
        if self.halt is not None:
            raise self.halt

    def refuse_to_commit(self, why: str) -> None:
        """Fail the attempt, whatever its handler goes on to do."""
        self.halt = self.halt or TransactionError(why)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Stop the timeout's clock: waiting for a connection is not the job's doing."""
        with _lock:
            if not self._untimed_waits:
                self._time_left, self.deadline = self.deadline - time.monotonic(), math.inf
            self._untimed_waits += 1
        try:
            yield
        finally:
            with _lock:
                self._untimed_waits -= 1
                if not self._untimed_waits:
                    self.deadline = time.monotonic() + self._time_left

    def break_cycles(self) -> None:
        """Once the handler is done. Its payload would otherwise wait for the garbage collector."""
        self.job = self.steps = self.on_use = None
        self.participants = ()

    def enter(self, resource: AbstractContextManager[T]) -> T:
        """Hold a resource until the handler ends. It is left before the commit."""
        self.held = self.held or ExitStack()
        return self.held.enter_context(resource)

    def read(self, key: StateKey, again: bool = True) -> Op[str | None]:
        """A key as this attempt sees it, less increments. Unless `again`, the last read will do."""
        if self._opened is not None:
            return (yield from state.read(self if self.halt is None else self.context, [key]))[0]
        if self.effects is not None and key in self.effects.writes:
            return self.effects.writes[key][1]
        if not again and self._last_read and self._last_read[0] == key:
            return self._last_read[1]
        value = yield from self.retry(lambda: self.context.read(key))
        self._last_read = key, value
        return value

    def buffer_write(self, key: StateKey, value: str | None) -> bool:
        """Buffer a state write, if that is possible."""
        if (effects := self._buffer_with_room(len(value or ""))) is not None:
            effects.write(key, self.id, value)
            return True
        if self.effects is not None:
            self.effects.increments.pop(key, None)
        self.note_sent(describe_key(key))
        return False

    def buffer_increment(self, key: StateKey, increment: Increment) -> None:
        """These stay buffered even in a transaction, so that the key is locked only to commit."""
        self._buffer().increment(key, increment)

    def send_increments(self, key: StateKey | None = None) -> Op[None]:
        """Move one key's increments, or all, to the transaction, where a query can see them."""
        if self.effects is not None and (increments := self.effects.increments):
            moved = Effects()
            for each in [key] if key else list(increments):
                for increment in increments.pop(each, ()):
                    moved.increment(each, increment)
            if moved.size:
                yield from db_effects.apply(self, moved)

    def note_sent(self, *words: str) -> None:
        self.sent += words[: _MOST_NOTED - len(self.sent)]

    def buffer_jobs(self, jobs: Sequence[NewJob]) -> bool:
        """Buffer jobs, unless the database may refuse one: the caller must hear."""
        fields = self.context.group_fields
        for job in jobs:
            if job.kind.queue not in fields:
                return False
            if (field := fields[job.kind.queue]) is not None:
                payload = codec.decode(job.payload)
                group = payload.get(field) if type(payload) is dict else None
                if not isinstance(group, str | int) or len(str(group)) > 128:
                    return False
        if (effects := self._buffer_with_room(sum([job.size for job in jobs]))) is not None:
            effects.add_jobs(jobs)
        else:
            self.note_sent(describe_job(jobs[0]))
        return effects is not None

    def _buffer_with_room(self, size: int) -> Effects | None:
        if (
            self._opened is not None
            or ((self.effects and self.effects.size) or 0) + size > _BUFFER_BYTES
        ):
            return None
        return self._buffer()

    def _buffer(self) -> Effects:
        self.check()
        self.buffered += 1
        if self.on_use is not None:
            self.on_use()
        if self.effects is None:
            self.effects = Effects()
        return self.effects

    @property
    def commits_effects(self) -> bool:
        """Whether the way in which it has ended keeps its effects."""
        return self.failure is None or self.failure.outcome == "suspended"

    def ending_call(self) -> Call:
        """Records how it has ended, apart from any exchange."""
        effects = self.effects if self.commits_effects else None
        if self.failure is None:
            return attempts.complete_call(self.attempt_id, self.result, effects)
        return attempts.end_call(self.attempt_id, self.failure, effects)

    def call(self, call: Call) -> Op[str | None]:
        """Run a call in the job's transaction."""
        transaction = yield from self.join()
        return (yield from transaction.call(call))

    def join(self, along: Along | None = None) -> Op[Transaction]:
        """The job's transaction. If it must be opened, `along` is sent in the same round trip."""
        self.check()
        with _lock:
            first = self._opened is None
            opened = self._opened = self._opened or Opening()
        if first:
            try:
                yield from self.retry(partial(self._begin, along))
            except BaseException as error:
                opened.end(error)
                raise
            opened.end(None)
        else:
            yield from opened.wait()
        assert self.transaction is not None
        return self.transaction

    def lend(self, along: Along | None = None) -> Op[Transaction]:
        """`join`, for one who will send statements of their own."""
        transaction = yield from self.join(along)
        if not transaction.lent and transaction.before_lending is not None:
            yield from transaction.before_lending()
        transaction.lent = True
        return transaction

    def _begin(self, along: Along | None) -> Op[None]:
        self.transaction = transaction = self.context.transaction(self)
        transaction.on_use, transaction.on_check = self._note_use, self.check
        try:
            self.waiting = self.waiting or Waiting("no connection is free", time.monotonic())
            with self.untimed():
                yield from self.context.connect(self, transaction)
            self.waiting = None
            then = () if along is None else along(transaction)
            yield from self._send_buffer(partial(transaction.begin, then=then))
            self.check()  # the handler may have ended, and left this task behind
        except BaseException:
            yield from transaction.close()
            raise

    def resume_transaction(self, settings: Values) -> Op[None]:
        """After a step has committed the transaction, or rolled it back."""
        assert self.transaction is not None
        try:
            yield from self._send_buffer(partial(self.transaction.resume, settings=settings))
        except BaseException as error:
            self.refuse_to_commit(f"the job's transaction could not go on after a step: {error}")
            raise

    def _send_buffer(self, begin: Callable[[Call], Op[None]]) -> Op[None]:
        buffer, sent = self.effects, None
        if buffer is not None:
            sent = Effects()
            sent.writes, sent.jobs, sent.size = buffer.writes, buffer.jobs, buffer.size
        fresh = time.monotonic() < self.claim.received + _FRESH_SECONDS
        yield from begin(attempts.begin_call(self.attempt_id, sent, fresh))
        if buffer is not None:
            self.note_sent(*describe(sent, _MOST_NOTED))
            buffer.writes, buffer.jobs = {}, []
            self.effects = buffer if buffer.increments else None

    def _note_use(self) -> None:
        if self.on_use is not None:
            self.on_use()

    def retry(self, operation: Callable[[], Op[T]]) -> Op[T]:
        """Repeat a statement of ours while it fails through no fault of the job's.

        `waiting` says why. The timeout's clock stops, unless it is a lock that the job waits for.
        """
        pause = 0.01
        try:
            while True:
                if self.revoked is not None or self.state != "running":
                    self.check()
                began = time.monotonic()
                try:
                    return (yield from operation())
                except DatabaseError as error:
                    if not (
                        isinstance(error, DatabaseUnavailable)
                        or is_transient(error)
                        or is_setup_fault(error)
                    ):
                        raise
                    if (yield StallsLoop()):
                        self.give_up("released", str(error))
                        raise
                    self.waiting = Waiting(
                        str(error), self.waiting.since if self.waiting else began
                    )
                    timed = error.sqlstate in LOCK_FAILURES
                if not timed:
                    self.deadline += time.monotonic() - began
                with nullcontext() if timed else self.untimed():
                    yield Sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2, 0.2 if timed else 1.0)
        finally:
            self.waiting = None


def attempts_of(
    claim: Claim, context: AttemptContext, handlers: Mapping[str, Handler], timed: bool = True
) -> list[Attempt]:
    """An attempt for each claimed job. `handlers` is from `Registry.by_number`."""
    limited = timed and claim.timeout_ms is not None
    usual = claim.received + (claim.timeout_ms or 0) / 1000 if limited else math.inf
    made = []
    for claimed in claim.jobs:
        handler, deadline = handlers[claimed.function], usual
        if handler.timeout is not ... and timed:
            deadline = claim.received + (handler.timeout or math.inf)
        made.append(Attempt(context, claim, claimed, handler, deadline))
    return made
