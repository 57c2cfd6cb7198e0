"""Reads annotations."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

_JSON_TYPES = (NoneType, bool, int, float, str, list, dict)


def resolve(annotation: Any, function: Callable[..., Any], local: Mapping[str, Any]) -> Any:
    """An annotation of `function`, with the names in its text looked up. May raise `NameError`.

    Each is read by itself, so that an error can name its parameter.
    """
    if annotation is inspect.Parameter.empty:
        return Any
    inner: Any = inspect.unwrap(function)
    while isinstance(inner, partial):
        inner = inspect.unwrap(inner.func)
    if not inspect.isroutine(inner):
        inner = inner.__init__ if inspect.isclass(inner) else inner.__call__
    generic = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    names = getattr(inner, "__globals__", {})
    return get_type_hints(holder, names, {**local, **generic}, include_extras=True)["value"]


def classes_in(annotation: Any) -> list[type]:
    """Every class that an annotation names, through containers, aliases and fields."""
    found: list[type] = []
    waiting = [annotation]
    seen: dict[int, object] = {}  # by identity, since an annotation need not be hashable
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        origin = get_origin(each)
        if origin is Annotated:
            waiting.append(get_args(each)[0])
        elif origin is Literal:
            waiting += map(type, get_args(each))
        elif origin is not None:
            waiting += [*get_args(each), origin]
        elif not isinstance(each, type):  # a NewType, or the alias of a `type` statement
            with suppress(NameError):
                waiting += [getattr(each, name, None) for name in ("__supertype__", "__value__")]
        elif each is not UnionType and each.__module__ != "typing":
            found.append(each)
            if dataclasses.is_dataclass(each) or issubclass(each, dict | tuple):
                with suppress(NameError):
                    waiting += get_type_hints(each).values()
    return found


def first_beyond_json(annotation: Any) -> type | None:
    """A class in the annotation that no JSON value is an instance of."""
    for each in classes_in(annotation):
        is_typed_dict = issubclass(each, dict) and hasattr(each, "__total__")
        # A list serves wherever a tuple is only read.
        if is_typed_dict or each is tuple or getattr(each, "_is_protocol", False):
            continue
        if not any(issubclass(kind, each) for kind in _JSON_TYPES):
            return each
    return None
