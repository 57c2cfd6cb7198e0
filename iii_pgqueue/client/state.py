"""`iii.state`: JSON values by scope and key. In a handler, writes commit with the job."""

from __future__ import annotations

import builtins
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias, TypedDict
from uuid import UUID

from iii_pgqueue import codec
from iii_pgqueue.attempt import Attempt, pending
from iii_pgqueue.client import state_ops
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import effects
from iii_pgqueue.db import state as store
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.db.effects import Effects, describe_key
from iii_pgqueue.db.state import Increment, StateKey
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op, twins

Key: TypeAlias = str | int | UUID


class Change(TypedDict):
    old_value: Any
    new_value: Any


class State:
    def __init__(self, router: Router) -> None:
        self._router = router

    def _get(
        self, scope: Key, key: Key, lock: bool = False, *, connection: object = None
    ) -> Op[Any]:
        """The value, or None. `lock` holds the key, present or not, until the attempt ends."""
        scoped_key, target = state_key(scope, key), self._router.target(connection, lock)
        if lock and not isinstance(target, Attempt | Borrowed):
            raise InvalidInput(
                "lock=True would hold nothing outside a handler or a transaction, or with "
                'InitOptions(state="immediate")'
            )
        if lock:
            yield from self._send_increments(target, scoped_key)
            text = yield from store.lock(target, scoped_key)
        elif type(target) is Attempt:
            return (yield from self._read_own(target, scoped_key))
        else:
            (text,) = yield from store.read(target, [scoped_key])
        return codec.decode(text)

    get, get_async = twins(_get)

    def _set(self, scope: Key, key: Key, value: Any, *, connection: object = None) -> Op[None]:
        return self._write(state_key(scope, key), codec.encode(value, "the value"), connection)

    set, set_async = twins(_set)

    def _delete(self, scope: Key, key: Key, *, connection: object = None) -> Op[None]:
        return self._write(state_key(scope, key), None, connection)

    delete, delete_async = twins(_delete)

    def _update(
        self, scope: Key, key: Key, ops: Sequence[Mapping[str, Any]], *, connection: object = None
    ) -> Op[Change]:
        """Apply operations to the value, atomically across jobs."""
        target, job = self._router.target(connection), self._router.job_id()
        scoped_key = state_key(scope, key)
        yield from self._send_increments(target, scoped_key)
        if type(target) is Attempt:
            target.note_sent(describe_key(scoped_key))
        old, new = yield from store.change(
            target, scoped_key, job, lambda text: state_ops.apply(text, ops)
        )
        return Change(old_value=codec.decode(old), new_value=codec.decode(new))

    update, update_async = twins(_update)

    def _increment(
        self,
        scope: Key,
        key: Key,
        by: float = 1,
        path: str | Sequence[str] = "",
        *,
        connection: object = None,
    ) -> Op[None]:
        """Add to a number. In a handler the key is locked only as the job commits."""
        if type(by) not in (int, float) or not math.isfinite(by):
            raise InvalidInput(f"by must be an int or a finite float, not {by!r:.40}")
        codec.encode(path, "path")
        keys = tuple(state_ops.path_of({"path": path if isinstance(path, str) else list(path)}))
        exact = by if isinstance(by, int) else Decimal(repr(by))
        increment, target = (
            Increment(self._router.job_id(), keys, exact),
            self._router.target(connection),
        )
        # A block that rolls back must undo it, which only the database can see to.
        if type(target) is Attempt and not pending.open_block(target):
            target.buffer_increment(state_key(scope, key), increment)
        else:
            added = Effects()
            added.increment(state_key(scope, key), increment)
            yield from effects.apply(target, added)

    increment, increment_async = twins(_increment)

    def _list(self, scope: Key, *, connection: object = None) -> Op[builtins.list[Any]]:
        """The scope's values, in the order of their keys."""
        name = codec.name(scope, "scope")
        return (yield from store.values((yield from self._lister(connection)), name))

    list, list_async = twins(_list)

    def _scopes(self, *, connection: object = None) -> Op[builtins.list[str]]:
        """The scopes that have a key."""
        return (yield from store.scopes((yield from self._lister(connection))))

    scopes, scopes_async = twins(_scopes)

    def _write(self, scoped_key: StateKey, text: str | None, connection: object) -> Op[None]:
        target = self._router.target(connection)
        if type(target) is Attempt and target.transaction is not None:
            _refuse_in_block(target, scoped_key)
        if type(target) is not Attempt or not target.buffer_write(scoped_key, text):
            yield from store.write(target, scoped_key, self._router.job_id(), text)

    def _replace(self, scoped_key: StateKey, text: str | None, connection: object) -> Op[Any]:
        """Write a key, and return what it held."""
        target = self._router.target(connection)
        if type(target) is Attempt:
            own = yield from self._read_own(target, scoped_key, again=False)
            yield from self._write(scoped_key, text, connection)
            return own
        else:
            old, _ = yield from store.change(
                target, scoped_key, self._router.job_id(), lambda _: text
            )
        return codec.decode(old)

    def _read_own(self, attempt: Attempt, key: StateKey, again: bool = True) -> Op[Any]:
        text = yield from attempt.read(key, again)
        for _, path, by in attempt.effects.increments.get(key, ()) if attempt.effects else ():
            number = by if isinstance(by, int) else float(by)
            text = state_ops.apply(text, [{"type": "increment", "path": path, "by": number}])
        return codec.decode(text)

    def _send_increments(self, target: Executor, key: StateKey | None) -> Op[None]:
        if type(target) is Attempt:
            _refuse_in_block(target, key)
            yield from target.send_increments(key)

    def _lister(self, connection: object) -> Op[Executor]:
        # Buffered writes must reach the job's transaction for a query to see them.
        attempt = self._router.attempt()
        buffer = attempt.effects if attempt else None
        if buffer is None or not (buffer.writes or buffer.increments):
            return self._router.reader(connection)
        target = self._router.target(connection)
        yield from self._send_increments(target, None)
        return target


def _refuse_in_block(attempt: Attempt, key: StateKey | None) -> None:
    """A block that rolled back would take along increments that were made before it."""
    increments = attempt.effects.increments if attempt.effects else {}
    if (key in increments if key else increments) and (block := pending.open_block(attempt)):
        raise InvalidInput(
            f"a key that this job has incremented can't be written, locked or listed inside "
            f"{block}: increment it after the block, or inside it"
        )


def state_key(scope: object, key: object) -> StateKey:
    return codec.name(scope, "scope"), codec.name(key, "key")
