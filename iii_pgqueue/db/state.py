"""Reads and writes of `iii.state`. A value is JSON text, and None is an absent key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.db.call import Call, Executor, ask
from iii_pgqueue.sync_async import Op

StateKey: TypeAlias = tuple[str, str]  # scope and key
Writes: TypeAlias = Mapping[
    StateKey, tuple[str | None, str | None]
]  # the writing job and the value


class Increment(NamedTuple):
    job: str | None
    path: tuple[str, ...]
    by: int | Decimal
    """Not a float, so that the sum is the same however the increments are batched."""


def read(target: Executor, keys: Sequence[StateKey]) -> Op[list[str | None]]:
    answer = yield from target.call(Call("_state_get", dumps(keys)))
    return [line or None for line in (answer or "").split("\n")]


def lock(target: Executor, scoped_key: StateKey) -> Op[str | None]:
    return target.call(Call("_state_lock", *scoped_key))


def write(
    target: Executor, scoped_key: StateKey, job: str | None, value: str | None
) -> Op[str | None]:
    return target.call(Call("_state_write", as_effects({scoped_key: (job, value)})))


def change(
    target: Executor,
    scoped_key: StateKey,
    job: str | None,
    edit: Callable[[str | None], str | None],
) -> Op[tuple[str | None, str | None]]:
    """Replace a value atomically, in a transaction or not. Returns the old and the new."""
    while True:
        old = yield from lock(target, scoped_key)
        new = edit(old)
        swap = Call("_state_swap", *scoped_key, old, as_effects({scoped_key: (job, new)}))
        if (yield from target.call(swap)):
            return old, new


def values(target: Executor, scope: str) -> Op[list[Any]]:
    """The scope's values, in the order of their keys."""
    return ask(target, "_state_list", scope)


def scopes(target: Executor) -> Op[list[str]]:
    return ask(target, "_state_scopes")


def as_effects(writes: Writes) -> str:
    """The list that `iii._write_keys` takes. Sorted, so that two batches can't deadlock."""
    rows = []
    for (scope, key), (job, value) in sorted(writes.items()):
        writer = f'"{job}"' if job else "null"
        rows.append(f"[{dumps(scope)},{dumps(key)},{writer}{',' if value else ''}{value or ''}]")
    return f"[{','.join(rows)}]"


def increments_as_effects(increments: Mapping[StateKey, Sequence[Increment]]) -> str:
    """The list that `iii._increment_keys` takes."""
    rows = [
        f"{dumps([*key, job, path])[:-1]},{by}]"
        for key in sorted(increments)
        for job, path, by in increments[key]
    ]
    return f"[{','.join(rows)}]"
