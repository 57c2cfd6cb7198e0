"""The steps of one run of a handler: replaying those that are recorded, and running `once`.

Threads: the handler's tasks and threads may run steps side by side. Those can't share the job's one
transaction, so only a step that runs by itself may have database effects.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from iii_pgqueue import codec
from iii_pgqueue.attempt import pending, recorded_errors
from iii_pgqueue.attempt.attempt import Attempt, current
from iii_pgqueue.attempt.pending import NOTHING, UndoPoint
from iii_pgqueue.db import steps as db
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.db.steps import Kind, RecordedStep, StepId
from iii_pgqueue.errors import DatabaseUnavailable, InvalidInput, Revoked, Snooze, WorkflowError
from iii_pgqueue.sync_async import Invoke, Op, Sleep, in_event_loop, tick

_REPEATABLE = ("sleep", "wait_for")
_CANCELLED_AFTER = "cancelled_after"
"""In a recorded error: how many seconds after its run's first step it was cancelled."""
_lock = threading.Lock()


@dataclass(eq=False, slots=True)
class Running:
    """A `once` whose function has begun, and that is not recorded yet."""

    name: str
    overlaps: str | None = None
    """Words for what else ran in the job meanwhile."""
    touched: bool = False
    """Whether its own code has used the job's effects or connection."""
    ended: Future[None] | None = None
    """Made by a wait that must let it end first."""


class Failed(NamedTuple):
    """A step's failure that the handler has seen, and that a later step makes final."""

    add_to: Callable[[Effects], None]
    at: int
    seen_by: object


running_step: ContextVar[Running | None] = ContextVar("iii_step", default=None)


@dataclass(eq=False)
class Steps:
    attempt: Attempt
    waits: Any = None
    """Its `Waits`, made on first use."""
    began: float = field(default_factory=time.monotonic)
    recorded: dict[StepId, RecordedStep] | None = None
    running: list[Running] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)
    reached: dict[str, tuple[Kind, int]] = field(default_factory=dict)
    """For each name that this run has used, as what and how often."""
    clean: pending.Tally = NOTHING
    """The tally with nothing pending but what the hooks did before the handler."""
    last_recorded: StepId | None = None
    """The latest step of earlier runs, until this run has caught up with them."""

    def mistake(self, message: str) -> NoReturn:
        """Remembered, so that the job is dead even if the handler swallows this."""
        if not isinstance(self.attempt.halt, WorkflowError):
            self.attempt.halt = WorkflowError(message)
        raise self.attempt.halt

    def load(self) -> Op[dict[StepId, RecordedStep]]:
        """The recorded steps. They are read once a run, and only if there are any."""
        if self.recorded is None:
            attempt, found = self.attempt, []
            if attempt.claimed.details().get("has_steps"):
                found = yield from attempt.retry(lambda: db.read(attempt.context, attempt.id))
            if self.recorded is None:  # another task may have been quicker
                self.recorded = {step.id: step for step in found}
                self.last_recorded = found[-1].id if found else None
        return self.recorded

    def reach(self, name: str, kind: Kind) -> Op[tuple[StepId, RecordedStep | None]]:
        """Note that the handler has come to a step, and find its record."""
        attempt = self.attempt
        attempt.check()
        with _lock:
            earlier, count = self.reached.get(name, (kind, 0))
            self.reached[name] = kind, count + 1
        if count and (kind not in _REPEATABLE or kind != earlier):
            self.mistake(
                f"the step name {name!r} is used twice in one run: give each step a name of its "
                'own, as in f"charge {order}"'
            )
        id = StepId(name, count + 1)
        step = (self.recorded if self.recorded is not None else (yield from self.load())).get(id)
        if step is None or id == self.last_recorded:
            self.last_recorded = None
        if step is not None and step.kind != kind:
            self.mistake(
                f"step {name!r} is recorded as a `{step.kind}`, and the code now has a `{kind}` "
                "there: give the new step a new name"
            )
        if step is not None and step.left_out:
            (step,) = yield from attempt.retry(lambda: db.read(attempt.context, attempt.id, id))
        return id, step

    def has_reached(self, id: StepId) -> bool:
        return self.reached.get(id.name, ("", 0))[1] >= id.occurrence

    def note_failure(self, add_to: Callable[[Effects], None]) -> None:
        self.failed.append(Failed(add_to, tick(), who_runs()))

    def failures_seen(self) -> list[Failed]:
        """Those that the code now running can have gone on from.

        A task that was started before another one's step failed is that step's sibling, as under
        `asyncio.gather`. Its own steps say nothing about that failure.
        """
        if not self.failed:
            return []
        me, made_at = who_runs(), child_task_made_at()
        return [each for each in self.failed if not 0 < made_at < each.at or me is each.seen_by]

    def take_failures(self, seen: list[Failed]) -> Effects:
        """Records that make failures final, to commit with the step that came after them."""
        records = Effects()
        for each in seen:
            if each in self.failed:
                self.failed.remove(each)
                each.add_to(records)
        return records

    def once(self, name: str, function: Callable[[], Any]) -> Op[Any]:
        if not callable(function):
            self.mistake(
                f"step {name!r} takes a function, not {type(function).__name__}: put `lambda:` "
                "before the call"
            )
        id, recorded = yield from self.reach(name, "once")
        if recorded is not None:
            if recorded.error is not None:
                # Whatever cancelled it, such as a timeout around it, must be let do so again: only
                # that gives the handler the error that it got the first time.
                if (seconds := recorded.error.get(_CANCELLED_AFTER)) is not None:
                    yield Sleep(seconds + 1)
                raise recorded_errors.rebuild(recorded.error)
            return codec.decode(recorded.value)

        attempt, step, seen = self.attempt, Running(name), self.failures_seen()
        with _lock:
            for other in self.running:
                other.overlaps, step.overlaps = f"step {name!r}", f"step {other.name!r}"
            self.running.append(step)
        attempt.on_use = self._note_use
        token = running_step.set(step)
        try:
            text = yield from self._run(step, function, seen)
        except (Exception, asyncio.CancelledError) as error:
            if not (attempt.revoked or attempt.halt) and not isinstance(error, _NOT_THE_STEPS):
                failure = recorded_errors.record(error)
                if isinstance(error, asyncio.CancelledError):
                    failure[_CANCELLED_AFTER] = time.monotonic() - self.began
                self.note_failure(lambda to: db.add_failure(to, attempt.id, name, failure))
            raise
        finally:
            running_step.reset(token)
            with _lock:
                self.running.remove(step)
            if step.ended is not None:
                step.ended.set_result(None)
        assert self.recorded is not None
        self.recorded[id] = RecordedStep(id, "once", True, None, None, False, None, None, True)
        return codec.decode_as_stored(text)

    def _run(self, step: Running, function: Callable[[], Any], seen: list[Failed]) -> Op[str]:
        attempt = self.attempt
        before = yield from pending.tally(attempt)
        # Unless the step could commit, there is no need for a way to undo it.
        point: UndoPoint | None = None
        if before == self.clean and step.overlaps is None and not pending.open_block(attempt):
            point = yield from pending.undo_point(attempt, before)

        step.touched = False
        try:
            text = _encode_value(step.name, (yield Invoke(function)))
            after = yield from pending.tally(attempt)
        except BaseException:
            yield from self._undo(step, before, point)
            raise

        attempt.check()
        has_effects = self._has_effects(step, before, after)
        point = self._require_alone(step, point) if has_effects else None
        seen = [each for each in seen if each in self.failed]  # a sibling may have recorded some
        records = self.take_failures(seen)
        db.add_value(records, attempt.id, step.name, text)
        try:
            if point is not None:
                yield from pending.commit_with_effects(attempt, records, point)
                self.clean = NOTHING
            else:
                yield from pending.commit_alone(attempt, records)
        except Exception as error:
            self.failed += seen
            if isinstance(error, DatabaseUnavailable):
                attempt.refuse_to_commit(f"step {step.name!r} lost its connection as it committed")
            raise
        except BaseException:
            # Cancelled with its commit under way: nobody knows what the handler may build on.
            attempt.refuse_to_commit(f"step {step.name!r} was cancelled while it was recorded")
            raise
        return text

    def _undo(self, step: Running, before: pending.Tally, point: UndoPoint | None) -> Op[None]:
        """Take back what a step did before it raised, since the handler may go on."""
        attempt = self.attempt
        if attempt.revoked or attempt.halt or attempt.state != "running":
            return
        try:
            has_effects = self._has_effects(step, before, (yield from pending.tally(attempt)))
        except Exception:
            # An SQL error has aborted the transaction, or an ORM can't flush what the step left.
            if point is None or step.overlaps:
                attempt.refuse_to_commit(f"step {step.name!r} broke the job's transaction")
                return
            has_effects = True
        if has_effects:
            point = self._require_alone(step, point)
            try:
                yield from pending.undo(attempt, point)
                self.clean = yield from pending.tally(attempt)
            except Exception as error:  # the step's own error says more
                attempt.refuse_to_commit(f"step {step.name!r} could not be undone: {error}")

    def _has_effects(self, step: Running, before: pending.Tally, after: pending.Tally) -> bool:
        transaction = self.attempt.transaction
        maybe_others = step.overlaps and (transaction is None or transaction.sees_all_use)
        return after != before and (step.touched or not maybe_others)

    def _require_alone(self, step: Running, point: UndoPoint | None) -> UndoPoint:
        """A step's effects commit with it, and so would take along whatever else is pending."""
        block = pending.open_block(self.attempt)
        if point is not None and step.overlaps is None and block is None:
            return point
        if step.overlaps is not None:
            problem = (
                f"while it overlaps or nests with {step.overlaps}: run them one after the other"
            )
        elif block is not None:
            problem = f"inside {block}: put the block inside the step"
        else:
            problem = "while earlier ones are pending: move those into a step, or after this one"
        return self.mistake(
            f"step {step.name!r} has database effects {problem}. Its function had begun, so "
            "whatever it does outside the database may have happened"
        )

    def _note_use(self) -> None:
        """Tell which step, if any, is using the job's effects or its connection."""
        step = running_step.get()
        for each in list(self.running):
            if each is step or current.get() is None:  # a thread of unknown origin may be any's
                each.touched = True
            elif step is None:
                each.overlaps = each.overlaps or "other code of the handler that uses the database"


_NOT_THE_STEPS = (Snooze, Revoked, DatabaseUnavailable, WorkflowError)


def _encode_value(name: str, value: object) -> str:
    try:
        return codec.encode(value, f"the result of step {name!r}")
    except InvalidInput as error:
        error.retryable = False  # a retry would repeat what the function did, and fail again
        error.add_note("The step's function had run. Have it return plain JSON, such as an id.")
        raise


def who_runs() -> object:
    """The current task, or else the current thread."""
    return (asyncio.current_task() if in_event_loop() else None) or threading.current_thread()


def child_task_made_at() -> int:
    """When the handler started the current task, as a `tick`. It is 0 for the handler's own."""
    task = asyncio.current_task() if in_event_loop() else None
    return getattr(task and task.get_coro(), "made_at", 0)


def steps_of(attempt: Attempt) -> Steps:
    with _lock:
        steps: Steps = attempt.steps or Steps(attempt)
        attempt.steps = steps
    return steps
