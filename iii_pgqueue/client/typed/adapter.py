"""The converter for any annotation that pydantic knows."""

from __future__ import annotations

import sys
import typing
from collections import OrderedDict
from functools import cache
from typing import Any

import typing_extensions
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from iii_pgqueue import codec
from iii_pgqueue.client.typed.annotations import classes_in
from iii_pgqueue.client.typed.compare import Mismatch, require_keys_kept, require_same
from iii_pgqueue.errors import InvalidInput

# By default pydantic stores bytes as UTF-8 text, which most bytes are not.
_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Adapter:
    unchanged: frozenset[type] = frozenset()

    def __init__(self, annotation: Any) -> None:
        classes = classes_in(annotation)
        if OrderedDict in classes:
            raise Mismatch("the order of an OrderedDict's keys is not stored; use a list of pairs")
        self._any_container = any(each.__module__ == "collections.abc" for each in classes)
        self._has_typed_dict = any(map(typing_extensions.is_typeddict, classes))
        if sys.version_info < (3, 12):
            for each in filter(typing.is_typeddict, classes):
                _let_pydantic_read(each)
        try:
            # In a tuple, since pydantic takes no configuration for a dataclass by itself.
            self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[annotation], config=_CONFIG)
            self._adapter.rebuild()  # raises a NameError for a class that is not yet complete
        except PydanticUserError as error:
            if error.code != "schema-for-unknown-type":
                raise Mismatch(error.message) from None
            name = annotation.__name__ if isinstance(annotation, type) else annotation
            raise Mismatch(
                f"{name} can't be stored as JSON; pass an id, or a dataclass of what is needed"
            ) from None

    def dump(self, value: Any) -> Any:
        try:
            checked = self._adapter.validate_python((value,), strict=True, by_name=True)
            (simple,) = self._adapter.dump_python(
                checked, mode="json", by_alias=False, round_trip=True, warnings=False
            )
            stored = codec.decode(codec.encode(simple, "it"))
        except ValidationError as error:
            raise _mismatch(error) from None
        except InvalidInput as error:
            raise Mismatch(str(error)) from None
        except (TypeError, ValueError) as error:
            raise Mismatch(f"it can't be stored as JSON: {error}") from None
        if self._has_typed_dict:
            require_keys_kept(value, checked[0])
        # Only a round trip shows that a union picks another member, or that a field is lost.
        require_same(checked[0], self.load(stored), self._any_container)
        return stored

    def load(self, stored: Any) -> Any:
        # Not strictly: behind a `before` validator, that would refuse the text of a datetime.
        try:
            return self._adapter.validate_json(codec.dumps([stored]), by_name=True)[0]
        except ValidationError as error:
            raise _mismatch(error) from None


def _mismatch(error: ValidationError) -> Mismatch:
    """Without the value, which may be a secret."""
    first = error.errors()[0]
    others = error.error_count() - 1
    return Mismatch(first["msg"] + (f" (and {others} more)" if others else ""), first["loc"][1:])


def _let_pydantic_read(kind: Any) -> None:
    """Before Python 3.12, pydantic reads only the TypedDict of `typing_extensions`."""

    @cache
    def equivalent() -> Any:
        fields = {}
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            # A marker that was written as text is missing from `__optional_keys__`.
            marked = typing.get_origin(hint) in (typing.Required, typing.NotRequired)
            optional = not marked and name in kind.__optional_keys__
            fields[name] = typing.NotRequired[hint] if optional else hint
        return typing_extensions.TypedDict(kind.__name__, fields)  # type: ignore[operator]

    if not hasattr(kind, "__get_pydantic_core_schema__"):
        kind.__get_pydantic_core_schema__ = lambda _, handler: handler.generate_schema(equivalent())
