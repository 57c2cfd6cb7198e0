"""An attempt's effects that are not committed yet: noticing them, committing them, undoing them."""

from __future__ import annotations

from typing import NamedTuple

from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.db import attempts, steps
from iii_pgqueue.db.call import sqlstate_of
from iii_pgqueue.db.effects import Effects
from iii_pgqueue.db.session_settings import Values
from iii_pgqueue.db.steps import StepCommit
from iii_pgqueue.errors import DatabaseError, Revoked
from iii_pgqueue.sync_async import Op

_LONGEST_LOCK_WAIT_MS = 100


class Tally(NamedTuple):
    """What an attempt has done since its last commit. Two differ if it did anything in between."""

    buffered: int = 0
    writes: int = 0
    locks: int = 0
    callbacks: int = 0


NOTHING = Tally()


class UndoPoint(NamedTuple):
    """What it takes to go back to a moment when only a hook's effects were pending."""

    tally: Tally
    buffer: Effects | None
    settings: Values
    savepoint: bool


def tally(attempt: Attempt) -> Op[Tally]:
    callbacks = 0
    for participant in attempt.participants:
        yield from participant.flush()
        callbacks += participant.callbacks()
    if attempt.transaction is None:
        return Tally(attempt.buffered, 0, 0, callbacks)
    writes, locks = yield from attempt.transaction.count_effects()
    return Tally(attempt.buffered, writes, locks, callbacks)


def open_block(attempt: Attempt) -> str | None:
    """Words for a block that the handler is inside, and that a commit would cut in two."""
    for participant in attempt.participants:
        if block := participant.open_block():
            return block
    if attempt.transaction is not None and attempt.transaction.open_blocks:
        return "a `connection.transaction()` block"
    return None


def undo_point(attempt: Attempt, now: Tally, with_savepoint: bool = False) -> Op[UndoPoint]:
    buffer = None
    if attempt.effects is not None and attempt.effects.size:
        buffer = Effects()
        buffer.extend(attempt.effects)
    if (transaction := attempt.transaction) is None:
        return UndoPoint(now, buffer, {}, False)
    if now == NOTHING and not with_savepoint:
        return UndoPoint(now, buffer, (yield from transaction.read_settings()), False)
    for participant in attempt.participants:
        yield from participant.before_commit()  # its release would take our savepoint along
    yield from transaction.savepoint()
    return UndoPoint(now, buffer, {}, True)


def undo(attempt: Attempt, point: UndoPoint) -> Op[None]:
    for participant in attempt.participants:
        yield from participant.before_rollback()
    attempt.effects, attempt.buffered = point.buffer, point.tally.buffered
    if (transaction := attempt.transaction) is None:
        return
    if point.savepoint:
        yield from transaction.roll_back_to_savepoint()
    else:
        yield from transaction.roll_back_and_go_on()
        yield from attempt.resume_transaction(point.settings)


def commit_alone(attempt: Attempt, records: Effects) -> Op[None]:
    """Commit steps, with any effects in `records`, and leave the job's transaction as it is."""
    commit = StepCommit(attempt.attempt_id, records)
    tries = 0

    def send() -> Op[object]:
        nonlocal tries
        tries += 1
        if tries == 1:
            try:
                return (yield from attempt.context.commit_steps(commit))
            except Exception:
                pass  # it shared its commit, so the fault may be another attempt's
        try:
            wait_ms = min(2 << min(tries, 10), _LONGEST_LOCK_WAIT_MS)
            call = steps.commit_call([commit], wait_ms)
            return (yield from attempt.context.call_for(attempt, call))
        except DatabaseError as error:
            if sqlstate_of(error) != steps.ALREADY_RECORDED:
                raise
        except Revoked as error:
            attempt.give_up("released", str(error))
            raise
        return None

    yield from attempt.retry(send)


def commit_with_effects(attempt: Attempt, records: Effects, point: UndoPoint) -> Op[None]:
    """Commit steps together with everything that is pending. If that fails, it is all undone."""
    transaction = attempt.transaction
    try:
        if transaction is None:
            if attempt.effects is not None:
                records.extend(attempt.effects)
            yield from commit_alone(attempt, records)
        else:
            for participant in attempt.participants:
                yield from participant.before_commit()
            settings = yield from transaction.read_settings()
            if attempt.effects is not None:
                records.extend(attempt.effects)
            last = steps.commit_call([StepCommit(attempt.attempt_id, records)])
            yield from transaction.commit_and_go_on(last)
    except Revoked as error:
        attempt.give_up("released", str(error))
        raise
    except Exception:
        if transaction is not None and point.savepoint:
            # A failed COMMIT has taken the hook's writes with it, so the attempt can't go on.
            attempt.refuse_to_commit("a step's commit failed, and undid a hook's writes")
        yield from undo(attempt, point._replace(savepoint=False))
        raise
    attempt.effects, attempt.buffered, attempt.sent = None, 0, ()
    if transaction is not None:
        yield from attempt.resume_transaction(settings)
    for participant in attempt.participants:
        yield from participant.after_commit()


def record_progress(attempt: Attempt, value: str) -> Op[object]:
    call = attempts.record_progress_call(attempt.attempt_id, value)
    return attempt.retry(lambda: attempt.context.call_for(attempt, call))
