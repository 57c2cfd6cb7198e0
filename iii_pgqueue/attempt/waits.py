"""Steps that wait: `call`, `gather`, `sleep` and `wait_for`.

A wait that is not over raises `Suspended` through the handler. Once the handler has unwound, the
wait's record and its children commit, and the job gives up its slot. Later the handler runs again
from the top.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, NoReturn

from iii_pgqueue import codec
from iii_pgqueue.attempt import pending
from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.handler import ChildCall, Handler
from iii_pgqueue.attempt.pending import UndoPoint
from iii_pgqueue.attempt.steps import Steps, child_task_made_at, running_step, steps_of, who_runs
from iii_pgqueue.db import effects as db_effects
from iii_pgqueue.db import steps as db
from iii_pgqueue.db.attempts import Failure
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.db.enqueue import NewJob
from iii_pgqueue.db.steps import Child, Kind, RecordedStep, StepId
from iii_pgqueue.errors import (
    IIIError,
    InvalidInput,
    JobFailed,
    Revoked,
    WaitTimeout,
    WorkflowError,
)
from iii_pgqueue.sync_async import Await, Op, Sleep

MAX_CHILDREN = 1_000_000
MAX_GATHER_BYTES = 256 * 2**20
MAX_STEPS = 10_000
_CHUNK_BYTES = 2 * 2**20


class Suspended(BaseException):
    """Unwinds a handler that must wait. It is no `Exception`, so that handlers don't catch it."""


class _Suspension(NamedTuple):
    step: StepId
    records: Effects
    children: list[NewJob]
    undo: UndoPoint
    """Whatever the handler does as it unwinds is undone."""


class Waits:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._attempt = steps.attempt
        self._waiting: tuple[str, object] | None = None  # the wait in progress, and whose it is
        self._suspension: _Suspension | None = None

    def sleep(self, name: str, until: float | datetime) -> Op[None]:
        with self._only_wait(name):
            id, step = yield from self._reach(name, "sleep")
            if step is None or not step.over:
                records = self._new_records(id, step, "sleep", until)
                yield from self._suspend(id, records)

    def wait_for(self, name: str, timeout: float | None) -> Op[Any]:
        attempt = self._attempt
        with self._only_wait(name):
            id, step = yield from self._reach(name, "wait_for")
            if step is None or not step.over:
                records = self._new_records(id, step, "wait_for", timeout)
                with released_if_refused(attempt):
                    step = yield from attempt.retry(
                        lambda: db.take_signal(attempt.context, attempt.attempt_id, id, records)
                    )
                (yield from self._steps.load())[id] = step
                # Under `drain`, that call may have run in the job's transaction.
                if attempt.context.caller is not None:
                    self._steps.clean = yield from pending.tally(attempt)
            if not step.over:
                yield from self._suspend(id, Effects())
        if step.error is not None:
            self._note_failure(step, 0)
            self._raise(WaitTimeout(f"no signal {name!r} came in time"))
        return codec.decode(step.value)

    def call(self, name: str, call: ChildCall[Any]) -> Op[Any]:
        with self._only_wait(name):
            self._require_call(call, "job.call")
            id, step = yield from self._reach(name, "call")
            if step is None:
                yield from self._start_children(id, "call", self._children_of([call], "job.call"))
            if step is None or step.child is None or step.child.status is None:
                yield from self._suspend(id, Effects())
        assert step is not None and step.child is not None
        if step.child.status != "completed":
            self._note_failure(step, 1)
            self._raise(_failure_of(step.child))
        return call.rebuild_result(codec.decode(step.child.result))

    def gather(
        self, name: str, calls: Iterable[ChildCall[Any]], return_exceptions: bool
    ) -> Op[list[Any]]:
        with self._only_wait(name):
            id, step = yield from self._reach(name, "gather")
            if step is None:
                children = self._children_of(calls, "job.gather")
                yield from self._require_nothing_pending(name)  # reading them may have had effects
                yield from self._start_children(id, "gather", children)
                return []
            results, failures = yield from self._read_results(step, return_exceptions)
        if failures:
            self._note_failure(step, failures)
            if not return_exceptions:
                self._raise(results[-1])
        return results

    def conclude(self, error: BaseException | None) -> Op[Failure | None]:
        """The handler has ended with this error, or none. Returns the suspension, if it is one."""
        attempt, suspension = self._attempt, self._suspension
        if suspension is None or (error is not None and not _is_only_suspension(error)):
            return None
        if error is None:
            self._steps.mistake(
                f"the handler caught the exception that suspends it at {suspension.step.name!r}, "
                "and returned: let it pass, and catch `Exception` in place of `BaseException`"
            )
        attempt.halt = None
        yield from pending.undo(attempt, suspension.undo)
        chunks = _chunks(attempt.id, suspension)
        last = next(chunks)
        with released_if_refused(attempt):
            for following in chunks:
                yield from db_effects.apply(attempt, last)
                last = following
        if attempt.effects is not None:
            last.extend(attempt.effects)
        attempt.effects = last
        return Failure("suspended", wait=suspension.step)

    @contextmanager
    def _only_wait(self, name: str) -> Iterator[None]:
        steps, me = self._steps, who_runs()
        if (inside := running_step.get()) is not None and inside in steps.running:
            steps.mistake(f"the wait {name!r} is inside step {inside.name!r}: move it out")
        if self._waiting is not None:
            other, owner = self._waiting
            # The handler's own task can only be unwinding from the first wait.
            if me is not owner and not (self._suspension and not child_task_made_at()):
                steps.mistake(
                    f"the waits {other!r} and {name!r} run at once, and a job can be suspended in "
                    "only one: use job.gather for children, or wait for one after the other"
                )
        self._attempt.check()
        if self._attempt.context.registry.immediate:
            steps.mistake(
                f'the wait {name!r} can\'t be used with InitOptions(state="immediate"), where each '
                "run of the handler would repeat its effects: remove that option"
            )
        self._waiting = name, me
        try:
            yield
        finally:
            if self._suspension is None:
                self._waiting = None

    def _reach(self, name: str, kind: Kind) -> Op[tuple[StepId, RecordedStep | None]]:
        steps = self._steps
        id, step = yield from steps.reach(name, kind)
        if child_task_made_at():
            yield Sleep(0)  # steps that were started along with this wait get to begin
        yield from self._let_steps_end()
        yield from self._require_nothing_pending(name)
        if step is None and len((yield from steps.load())) >= MAX_STEPS:
            steps.mistake(
                f"a job that waits may have {MAX_STEPS:,} steps, and {name!r} is one more: have it "
                "enqueue a new job to go on"
            )
        return id, step

    def _let_steps_end(self) -> Op[None]:
        while running := list(self._steps.running):
            if (ended := running[0].ended) is None:
                ended = Future()
                ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
                running[0].ended = ended
            if running[0] in self._steps.running:
                yield Await(ended)
        self._attempt.check()

    def _require_nothing_pending(self, name: str) -> Op[None]:
        attempt = self._attempt
        if block := pending.open_block(attempt):
            self._steps.mistake(f"the wait {name!r} is inside {block}: move it out")
        if (yield from pending.tally(attempt)) != self._steps.clean:
            self._steps.mistake(
                f"the handler reached the wait {name!r} with writes, new jobs or locks pending, "
                "which commit only when the job completes: make them in a job.once(...) step"
            )

    def _new_records(
        self, id: StepId, step: RecordedStep | None, kind: Kind, until: float | datetime | None
    ) -> Effects:
        if step is not None and step.error is None:  # else a redrive has taken its timeout back
            return Effects()
        records = self._steps.take_failures(self._steps.failures_seen())
        db.add_wait(records, self._attempt.id, id, kind, until)
        return records

    def _require_call(self, call: object, caller: str) -> None:
        if not hasattr(call, "as_child"):
            self._steps.mistake(
                f"{caller} takes calls such as task.bind(...), not {type(call).__name__}"
            )

    def _children_of(self, calls: Iterable[ChildCall[Any]], caller: str) -> list[NewJob]:
        if isinstance(calls, str | bytes | Mapping) or not isinstance(calls, Iterable):
            self._steps.mistake(f"{caller} takes calls from `bind`, not {type(calls).__name__}")
        too_many = (
            f"{caller} takes {MAX_CHILDREN:,} calls and 256 MiB at most: give each child a range "
            "of the work, or gather in several steps"
        )
        if isinstance(calls, Sized) and len(calls) > MAX_CHILDREN:
            self._steps.mistake(too_many)
        children: list[NewJob] = []
        size, parent, kind = 0, self._attempt.id, None
        for call in calls:
            self._require_call(call, caller)
            try:
                child = call.as_child(parent)
            except InvalidInput as error:
                self._steps.mistake(f"{caller}: {error}")
            # A million children that are alike then share one object.
            kind = kind if kind is not None and kind == child.kind else child.kind
            children.append(NewJob(kind, *child[1:]))
            size += len(child.payload) + len(child.metadata)
            if len(children) > MAX_CHILDREN or size > MAX_GATHER_BYTES:
                self._steps.mistake(too_many)
        return children

    def _start_children(self, id: StepId, kind: Kind, children: list[NewJob]) -> Op[None]:
        attempt = self._attempt
        records = self._steps.take_failures(self._steps.failures_seen())
        db.add_wait(records, attempt.id, id, kind, total=len(children))
        if children:
            yield from self._suspend(id, records, children)
        yield from pending.commit_alone(attempt, records)
        recorded = RecordedStep(id, kind, True, None, None, False, 0, None, False)
        (yield from self._steps.load())[id] = recorded

    def _read_results(self, step: RecordedStep, past_failure: bool) -> Op[tuple[list[Any], int]]:
        """The results, up to the first failure unless `past_failure`, and how many failed."""
        attempt = self._attempt
        results: list[Any] = []
        handlers = attempt.context.registry.handlers
        size = read = failures = 0
        while read < (step.total or 0):
            read_page = partial(db.read_children, attempt.context, attempt.id, step.id.name, read)
            page = yield from attempt.retry(read_page)
            if not page:
                self._steps.mistake(f"the records of the children of {step.id.name!r} were deleted")
            read += len(page)
            for child in page:
                if child.status is None:  # it was redriven
                    yield from self._suspend(step.id, Effects())
                if past_failure or not failures:
                    size += len(child.result or child.error or "")
                    results.append(_outcome_of(child, handlers.get(child.function_id)))
                failures += child.status != "completed"
            if size > MAX_GATHER_BYTES:
                self._steps.mistake(
                    f"the results of {step.id.name!r} are over 256 MiB: have the children store "
                    "them, and return a key"
                )
        return results, failures

    def _note_failure(self, step: RecordedStep, failed_children: int) -> None:
        if not step.final:
            job = self._attempt.id
            self._steps.note_failure(lambda to: db.make_final(to, job, step.id, failed_children))

    def _raise(self, error: IIIError) -> NoReturn:
        # A retry would only replay this.
        error.retryable = False
        raise error

    def _suspend(
        self, id: StepId, records: Effects, children: list[NewJob] | None = None
    ) -> Op[NoReturn]:
        attempt = self._attempt
        if self._steps.running:
            yield from self._let_steps_end()
            yield from self._require_nothing_pending(id.name)
        point = yield from pending.undo_point(attempt, self._steps.clean, with_savepoint=True)
        attempt.check()
        self._suspension = _Suspension(id, records, children or [], point)
        attempt.halt = Suspended(id.name)
        raise attempt.halt


def waits_of(attempt: Attempt) -> Waits:
    steps = steps_of(attempt)
    waits: Waits = steps.waits or Waits(steps)
    steps.waits = waits
    return waits


@contextmanager
def released_if_refused(attempt: Attempt) -> Iterator[None]:
    """The database refuses a wait's record if the claim is lost, or a failed child was redriven.

    Neither is the handler's fault, and it must not go on as if the wait had failed.
    """
    try:
        yield
    except Revoked as error:
        attempt.give_up("released", str(error))
        raise


def require_wait_reached(attempt: Attempt) -> None:
    """A handler that returns must have passed the wait that it was woken from."""
    woke_from = attempt.claimed.details().get("wait_step")
    if woke_from is not None:
        id = StepId(woke_from, attempt.claimed.details()["wait_occurrence"])
        if not steps_of(attempt).has_reached(id):
            raise WorkflowError(
                f"the handler returned without reaching the wait {woke_from!r} that woke it. Code "
                "outside steps runs again on current data, so read whatever decides its path in a "
                "job.once(...) step. A redrive accepts the new path"
            )


def _failure_of(child: Child) -> JobFailed:
    return JobFailed(child.id, child.status or "", child.error)


def _outcome_of(child: Child, handler: Handler | None) -> Any:
    if child.status != "completed":
        return _failure_of(child)
    value, rebuild = codec.decode(child.result), handler and handler.rebuild_result
    return rebuild(value) if rebuild else value


def _is_only_suspension(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # as from a TaskGroup
        return all(map(_is_only_suspension, error.exceptions))
    return isinstance(error, Suspended)


def _chunks(job: str, suspension: _Suspension) -> Iterator[Effects]:
    """The wait's record and its children, in pieces of which each fits in one call."""
    chunk, first = suspension.records, 0
    for child in suspension.children:
        if chunk.jobs and chunk.size > _CHUNK_BYTES:
            db.add_children(chunk, job, suspension.step.name, first, [j.id for j in chunk.jobs])
            yield chunk
            chunk, first = Effects(), first + len(chunk.jobs)
        chunk.add_jobs((child,))
    if chunk.jobs:
        db.add_children(chunk, job, suspension.step.name, first, [j.id for j in chunk.jobs])
    yield chunk
