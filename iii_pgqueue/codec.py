"""Values as PostgreSQL will hold them. What it can't hold is refused here, before any SQL."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from iii_pgqueue.errors import InvalidInput

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100
MAX_NAME_BYTES = 512
_MAX_SECONDS = 36_525 * 86_400

_NUL = re.compile(r"(?<!\\)(?:\\\\)*+\\u0000")
_EXPONENT = re.compile(r"\+\d+(?:[,\]}]|$)")
_STRING_OR_BIG_FLOAT = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|(\d(?:\.\d+)?e\+\d+)')
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _simplify(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    advice = '; pass its model_dump(mode="json")' if hasattr(type(value), "model_dump") else ""
    raise TypeError(f"JSON can't hold a value of type {type(value).__name__}{advice}")


# `JSONEncoder.encode` builds one of these on each call, which costs as much as a small payload.
# It is compact, keeps Unicode, and refuses NaN.
_encoder = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, _simplify, json.encoder.encode_basestring, None, ":", ",", False, False, False
)
_parse = json.JSONDecoder().raw_decode


def dumps(value: object) -> str:
    """JSON of what is known to be sound. The text never has a raw newline or tab."""
    return "".join(_encoder(value, 0))


def encode(value: object, what: str) -> str:
    """A user's value as JSON text that `jsonb` accepts. `what` names it in an error."""
    try:
        text = dumps(value)
        if "+" in text and _EXPONENT.search(text):
            text = _STRING_OR_BIG_FLOAT.sub(_keep_float, text)
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} holds a lone surrogate, which is not text") from None
    except RecursionError:
        raise InvalidInput(f"{what} is circular, or over {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        cause = "JSON can't hold NaN or infinity" if "Out of range" in str(error) else error
        raise InvalidInput(f"{what} is not JSON: {cause}") from None
    if size > MAX_BYTES:
        raise InvalidInput(f"{what} has {size:,} bytes as JSON; the limit is 1 MiB")
    if "\\" in text and "\\u0000" in text and _NUL.search(text):
        raise InvalidInput(f"{what} holds a NUL character, which PostgreSQL can't store")
    if size > 2 * MAX_DEPTH and _too_deep(text):
        raise InvalidInput(f"{what} is over {MAX_DEPTH} levels deep")
    return text


def decode(text: str | None) -> Any:
    """The value of JSON text from PostgreSQL; None if there is none."""
    return _parse(text)[0] if text else None


def decode_as_stored(text: str) -> Any:
    """Our own JSON as it would come back from `jsonb`, which puts shorter keys first."""
    return json.loads(text, object_pairs_hook=_in_stored_order) if "{" in text else decode(text)


def _in_stored_order(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(sorted(pairs, key=lambda pair: (len(key := pair[0].encode()), key)))


def _keep_float(match: re.Match[str]) -> str:
    # jsonb would hand 1e+23 back as an integer, and a different number.
    return f"{Decimal(match[1]):f}.0" if match[1] else match[0]


def _too_deep(text: str) -> bool:
    """Works on the text, since walking the value would cost more than encoding it."""
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    marks = text.encode().translate(_SQUARE, _NO_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # those outside strings
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
        if not brackets:
            return False
    return True


def name(value: object, what: str) -> str:
    """A name or key. An integer or a UUID stands for its text."""
    if type(value) is str:
        if value.isascii() and 0 < len(value) <= MAX_NAME_BYTES and "\0" not in value:
            return value
        text = value
    elif type(value) is int:
        text = str(value)
    elif isinstance(value, Enum):
        return name(value.value, what)
    elif isinstance(value, str | int | UUID) and not isinstance(value, bool):
        text = str(value)
    else:
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}")
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} holds a lone surrogate, which is not text") from None
    if not 0 < size <= MAX_NAME_BYTES:
        raise InvalidInput(f"{what} must have 1 to {MAX_NAME_BYTES} bytes, not {size:,}")
    if "\0" in text:
        raise InvalidInput(f"{what} holds a NUL character, which PostgreSQL can't store")
    return text


def seconds(value: object, what: str) -> float:
    """A duration, given as seconds or a `timedelta`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidInput(f"{what} must be seconds or a timedelta, not {type(value).__name__}")
    if not 0 <= value <= _MAX_SECONDS:
        raise InvalidInput(f"{what} must be from 0 to 100 years, not {value} seconds")
    return float(value)


def storable(text: str, limit: int) -> str:
    """Any text, escaped so that PostgreSQL takes it, with its middle cut out if it is too long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-limit // 2 :]}"
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
