"""Turns a value of one annotation into JSON, and back."""

from __future__ import annotations

from types import NoneType, UnionType
from typing import Any, Never, NoReturn, Protocol, Union, get_args, get_origin

from iii_pgqueue import codec
from iii_pgqueue.client.typed.compare import Mismatch, require_same
from iii_pgqueue.errors import InvalidInput

_SCALARS = frozenset({NoneType, bool, int, float, str})


class Converter(Protocol):
    """Both methods raise `Mismatch`."""

    unchanged: frozenset[type]
    """The types whose values both methods return as they are, so that callers may skip them."""

    def dump(self, value: Any) -> Any: ...
    def load(self, stored: Any) -> Any: ...


def converter_for(annotation: Any) -> Converter:
    """Raises `NameError` if a class refers to one that is not yet defined, or `Mismatch`."""
    if annotation in (Any, object, Never, NoReturn):
        return _Json()
    is_union = get_origin(annotation) in (Union, UnionType)
    members = get_args(annotation) if is_union else (annotation,)
    if all(isinstance(each, type) and each in _SCALARS for each in members):
        return _Scalar(members)
    # Importing pydantic takes longer than importing this whole package.
    from iii_pgqueue.client.typed.adapter import Adapter

    return Adapter(annotation)


class _Json:
    """For a value with no annotation, which nothing could rebuild."""

    unchanged = _SCALARS

    def dump(self, value: Any) -> Any:
        try:
            stored = codec.decode(codec.encode(value, "it"))
            require_same(value, stored)
        except InvalidInput as error:
            raise Mismatch(str(error)) from None
        except Mismatch as mismatch:
            mismatch.problem += "; annotate it with its type"
            raise
        return stored

    def load(self, stored: Any) -> Any:
        return stored


class _Scalar:
    def __init__(self, members: tuple[type, ...]) -> None:
        self.unchanged = frozenset(members)
        self._name = " or ".join(_name(each) for each in members)

    def dump(self, value: Any) -> Any:
        if type(value) in self.unchanged:
            return value
        # A subclass, such as a Receipt or one of Django's choices, is what was asked for.
        if isinstance(value, str) and str in self.unchanged:
            return str.__str__(value)
        if isinstance(value, int) and not isinstance(value, bool):
            if int in self.unchanged:
                return int(value)
            if float in self.unchanged and abs(value) <= 2**53:
                return float(value)
        if isinstance(value, float) and float in self.unchanged:
            return float(value)
        raise Mismatch(f"expected {self._name}, not {_name(type(value))}")

    def load(self, stored: Any) -> Any:
        # JSON has one kind of number, so another producer may write 7 as 7.0.
        if type(stored) is float and float not in self.unchanged and stored.is_integer():
            stored = int(stored)
        return self.dump(stored)


def _name(kind: type) -> str:
    return "None" if kind is NoneType else kind.__name__
