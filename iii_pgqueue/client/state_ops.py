"""The operations of `state::update`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.errors import InvalidInput

_ABSENT: Any = object()


def apply(stored: str | None, ops: Sequence[Mapping[str, Any]]) -> str:
    """The value after all the operations. One that can't be done raises, and none is."""
    if not isinstance(ops, list | tuple):
        raise InvalidInput("ops must be a list of objects, each with `type` and `path`")
    value = _ABSENT if stored is None else codec.decode(stored)
    # Through the codec, so that the caller's objects are neither changed nor of foreign types.
    for number, op in enumerate(codec.decode(codec.encode(ops, "ops"))):
        try:
            path = path_of(op)
            value = _at(value, path, _edit(op, path))
        except InvalidInput as error:
            raise InvalidInput(f"ops[{number}]: {error}") from None
    return codec.encode(None if value is _ABSENT else value, "the updated value")


def path_of(op: object) -> list[str]:
    if not isinstance(op, dict):
        raise InvalidInput("expected an object with `type` and `path`")
    path = op.get("path")
    if path is None or isinstance(path, str):
        return [path] if path else []
    if isinstance(path, list) and all(isinstance(key, str) for key in path):
        if len(path) > codec.MAX_DEPTH:
            raise InvalidInput(f"`path` is over {codec.MAX_DEPTH} levels deep")
        return path
    raise InvalidInput("`path` must be a key, or a list of keys")


def _at(value: Any, path: list[str], edit: Callable[[Any], Any]) -> Any:
    if not path:
        return edit(value)
    parent = {} if value is _ABSENT or value is None else value
    if not isinstance(parent, dict):
        raise InvalidInput(f"can't reach {path[0]!r} in {_kind(parent)}")
    changed = _at(parent.get(path[0], _ABSENT), path[1:], edit)
    if changed is not _ABSENT:
        parent[path[0]] = changed
    else:
        parent.pop(path[0], None)
        if value is _ABSENT:
            return value
    return parent


def _edit(op: dict[str, Any], path: list[str]) -> Callable[[Any], Any]:
    kind = op.get("type")
    if kind == "remove":
        return lambda _: _ABSENT
    if not isinstance(kind, str) or kind not in _EDITS:
        raise InvalidInput(f"unknown type {kind!r}; use {', '.join(_EDITS)} or remove")
    field, edit = _EDITS[kind]
    if field not in op:
        raise InvalidInput(f"{kind} needs `{field}`")
    if kind == "append" and len(path) > 1:
        # As in iii, where only a field of the top level starts as text.
        return lambda old: edit([] if old is _ABSENT else old, op[field])
    return lambda old: edit(None if old is _ABSENT else old, op[field])


def _merge(old: Any, value: Any) -> Any:
    if not isinstance(old, dict | None) or not isinstance(value, dict):
        raise InvalidInput(f"can't merge {_kind(value)} into {_kind(old)}")
    return (old or {}) | value


def _append(old: Any, value: Any) -> Any:
    if old is None:
        return value if isinstance(value, str) else [value]
    if isinstance(old, list):
        return [*old, value]
    if isinstance(old, str) and isinstance(value, str):
        return old + value
    raise InvalidInput(f"can't append {_kind(value)} to {_kind(old)}")


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise InvalidInput(f"expected a number, not {_kind(value)}")
    return value  # type: ignore[no-any-return]


def _kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")


_EDITS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "set": ("value", lambda _, value: value),
    "merge": ("value", _merge),
    "append": ("value", _append),
    "increment": ("by", lambda old, by: _number(0 if old is None else old) + _number(by)),
    "decrement": ("by", lambda old, by: _number(0 if old is None else old) - _number(by)),
}
