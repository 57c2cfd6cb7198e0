"""Finds where a value would differ after it has been stored and rebuilt."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any


class Mismatch(Exception):
    """A value does not fit its annotation. `path` leads to the part that doesn't."""

    def __init__(self, problem: str, path: Iterable[object] = ()) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, list(path)

    def describe(self, root: str) -> str:
        steps = (
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!r:.80}]"
            for step in self.path
        )
        return f"{root}{''.join(steps)}: {self.problem}"


def require_same(sent: Any, back: Any, any_container: bool = False) -> None:
    """With `any_container`, as for a `Sequence[int]`, a tuple may come back as a list."""
    kind = type(back)
    if type(sent) is not kind and not _stands_for(sent, kind, any_container):
        raise Mismatch(f"this {type(sent).__name__} would come back as {kind.__name__}")
    if kind in (str, int, float, bool) or isinstance(back, Enum):
        same = sent == back
    elif isinstance(back, datetime | time):
        # Only the offset is stored. `==` denies that two zones agree in a repeated hour.
        same = sent.isoformat() == back.isoformat()
    elif isinstance(back, Set):
        twins = {item: item for item in back}
        same = len(sent) == len(back) and all(item in twins for item in sent)
        for item in sent if same else ():
            require_same(item, twins[item], any_container)
    elif (parts := _parts(back)) is not None:
        given = _parts(sent) or {}
        keys = {key: key for key in parts}
        for key, value in given.items():
            try:
                if key not in keys or not (
                    type(key) is type(keys[key]) or _stands_for(key, type(keys[key]), False)
                ):
                    raise Mismatch(f"this {type(key).__name__} key would not come back as it is")
                require_same(value, parts[key], any_container)
            except Mismatch as mismatch:
                mismatch.path.insert(0, key)
                raise
        same = len(given) == len(parts)
    else:
        # A class that brings its own schema may have no equality of its own.
        same = sent == back or not any("__eq__" in vars(each) for each in kind.__mro__[:-1])
    if not same:
        raise Mismatch(f"this {kind.__name__} would come back with another value")


def require_keys_kept(given: Any, checked: Any) -> None:
    """pydantic drops in silence the keys that a `TypedDict` doesn't declare."""
    if given is checked or (parts := _parts(checked)) is None:
        return
    for key, value in (_parts(given) or {}).items():
        try:
            if key not in parts:
                raise Mismatch("its annotation has no such key, so it would be lost")
            require_keys_kept(value, parts[key])
        except Mismatch as mismatch:
            mismatch.path.insert(0, key)
            raise


def _stands_for(sent: object, kind: type, any_container: bool) -> bool:
    if kind is str:
        return isinstance(sent, str) and not isinstance(sent, Enum)  # such as a Receipt
    if kind in (float, Decimal):
        return type(sent) is int  # as a default of 0 often is
    if kind is dict:
        return any_container and isinstance(sent, Mapping)
    if kind in (set, frozenset):
        return any_container and isinstance(sent, Set)
    return any_container and kind is list and isinstance(sent, Sequence)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque | range):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if (fields := getattr(type(value), "model_fields", None)) is not None:
        return {name: getattr(value, name) for name in fields} | (value.model_extra or {})
    return None
