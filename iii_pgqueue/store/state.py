"""Reads and writes of `iii.state`. A value is JSON text, and None is an absent key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from iii_pgqueue.codec import dumps
from iii_pgqueue.steps import Op
from iii_pgqueue.store.call import Call, Executor

Place: TypeAlias = tuple[str, str]  # scope and key
Writes: TypeAlias = Mapping[Place, tuple[str | None, str | None]]  # the writing job and the value


def read(target: Executor, places: Sequence[Place]) -> Op[list[str | None]]:
    answer = yield from target.call(Call("_state_get", dumps(places)))
    return [line or None for line in (answer or "").split("\n")]


def lock(target: Executor, place: Place) -> Op[str | None]:
    return target.call(Call("_state_lock", *place))


def write(target: Executor, place: Place, job: str | None, value: str | None) -> Op[str | None]:
    return target.call(Call("_state_write", deferred({place: (job, value)})))


def change(
    target: Executor, place: Place, job: str | None, edit: Callable[[str | None], str | None]
) -> Op[tuple[str | None, str | None]]:
    """Replace a value atomically, in a transaction or not. Returns the old and the new."""
    while True:
        old = yield from lock(target, place)
        new = edit(old)
        swap = Call("_state_swap", *place, old, deferred({place: (job, new)}))
        if (yield from target.call(swap)):
            return old, new


def deferred(writes: Writes) -> str | None:
    """The `writes` of a routine. Sorted, so that two batches can't deadlock."""
    if not writes:
        return None
    rows = []
    for (scope, key), (job, value) in sorted(writes.items()):
        writer = f'"{job}"' if job else "null"
        rows.append(f"[{dumps(scope)},{dumps(key)},{writer}{',' if value else ''}{value or ''}]")
    return f"[{','.join(rows)}]"
