"""`iii.state`: JSON values by scope and key. In a handler, writes commit with the job."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict
from uuid import UUID

from iii_pgqueue import codec
from iii_pgqueue.attempt import Attempt
from iii_pgqueue.client import state_ops
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import state as store
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.state import StateKey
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
        if lock and isinstance(target, Pool):
            raise InvalidInput("lock=True would hold nothing outside a handler or a transaction")
        if lock:
            text = yield from store.lock(target, scoped_key)
        elif type(target) is Attempt:
            text = yield from target.read(scoped_key)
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
        old, new = yield from store.change(
            target, state_key(scope, key), job, lambda text: state_ops.apply(text, ops)
        )
        return Change(old_value=codec.decode(old), new_value=codec.decode(new))

    update, update_async = twins(_update)

    def _list(self, scope: Key, *, connection: object = None) -> Op[builtins.list[Any]]:
        """The scope's values, in the order of their keys."""
        return store.values(self._lister(connection), codec.name(scope, "scope"))

    list, list_async = twins(_list)

    def _scopes(self, *, connection: object = None) -> Op[builtins.list[str]]:
        """The scopes that have a key."""
        return store.scopes(self._lister(connection))

    scopes, scopes_async = twins(_scopes)

    def _write(self, scoped_key: StateKey, text: str | None, connection: object) -> Op[None]:
        target = self._router.target(connection)
        if type(target) is not Attempt or not target.buffer_write(scoped_key, text):
            yield from store.write(target, scoped_key, self._router.job_id(), text)

    def _replace(self, scoped_key: StateKey, text: str | None, connection: object) -> Op[Any]:
        """Write a key, and return what it held."""
        target = self._router.target(connection)
        if type(target) is Attempt:
            old = yield from target.read(scoped_key, again=False)
            yield from self._write(scoped_key, text, connection)
        else:
            old, _ = yield from store.change(
                target, scoped_key, self._router.job_id(), lambda _: text
            )
        return codec.decode(old)

    def _lister(self, connection: object) -> Executor:
        # Buffered writes must reach the job's transaction for a query to see them.
        attempt = self._router.attempt()
        choose = (
            self._router.target
            if attempt and attempt.effects and attempt.effects.writes
            else self._router.reader
        )
        return choose(connection)


def state_key(scope: object, key: object) -> StateKey:
    return codec.name(scope, "scope"), codec.name(key, "key")
