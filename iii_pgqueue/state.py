"""`iii.state`: JSON values by scope and key. In a handler, writes commit with the job."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict
from uuid import UUID

from iii_pgqueue import codec, state_ops
from iii_pgqueue.attempt import Attempt
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.router import Router
from iii_pgqueue.steps import Op, twins
from iii_pgqueue.store import state as store
from iii_pgqueue.store.call import Call
from iii_pgqueue.store.pool import Pool
from iii_pgqueue.store.state import Place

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
        place, target = place_of(scope, key), self._router.target(connection, lock)
        if lock and isinstance(target, Pool):
            raise InvalidInput("lock=True would hold nothing outside a handler or a transaction")
        if lock:
            text = yield from store.lock(target, place)
        elif type(target) is Attempt:
            text = yield from target.read(place)
        else:
            (text,) = yield from store.read(target, [place])
        return codec.decode(text)

    get, get_async = twins(_get)

    def _set(self, scope: Key, key: Key, value: Any, *, connection: object = None) -> Op[None]:
        return self._write(place_of(scope, key), codec.encode(value, "the value"), connection)

    set, set_async = twins(_set)

    def _delete(self, scope: Key, key: Key, *, connection: object = None) -> Op[None]:
        return self._write(place_of(scope, key), None, connection)

    delete, delete_async = twins(_delete)

    def _update(
        self, scope: Key, key: Key, ops: Sequence[Mapping[str, Any]], *, connection: object = None
    ) -> Op[Change]:
        """Apply operations to the value, atomically across jobs."""
        target, job = self._router.target(connection), self._router.job_id()
        old, new = yield from store.change(
            target, place_of(scope, key), job, lambda text: state_ops.apply(text, ops)
        )
        return Change(old_value=codec.decode(old), new_value=codec.decode(new))

    update, update_async = twins(_update)

    def _list(self, scope: Key, *, connection: object = None) -> Op[builtins.list[Any]]:
        """The scope's values, in the order of their keys."""
        return self._listing(Call("_state_list", codec.name(scope, "scope")), connection)

    list, list_async = twins(_list)

    def _scopes(self, *, connection: object = None) -> Op[builtins.list[str]]:
        """The scopes that have a key."""
        return self._listing(Call("_state_scopes"), connection)

    scopes, scopes_async = twins(_scopes)

    def _write(self, place: Place, text: str | None, connection: object) -> Op[None]:
        target = self._router.target(connection)
        if type(target) is not Attempt or not target.buffer_write(place, text):
            yield from store.write(target, place, self._router.job_id(), text)

    def _replace(self, place: Place, text: str | None, connection: object) -> Op[Any]:
        """Write a key, and return what it held."""
        target = self._router.target(connection)
        if type(target) is Attempt:
            old = yield from target.read(place, again=False)
            yield from self._write(place, text, connection)
        else:
            old, _ = yield from store.change(target, place, self._router.job_id(), lambda _: text)
        return codec.decode(old)

    def _listing(self, call: Call, connection: object) -> Op[builtins.list[Any]]:
        # Buffered writes must reach the job's transaction for a query to see them.
        attempt = self._router.attempt()
        choose = self._router.target if attempt and attempt.writes else self._router.reader
        return list(codec.decode((yield from choose(connection).call(call))))


def place_of(scope: object, key: object) -> Place:
    return codec.name(scope, "scope"), codec.name(key, "key")
