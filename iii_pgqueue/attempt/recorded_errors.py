"""A step's error as JSON, and the error that a replay raises for it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.errors import StepFailed

_SUMMARY_LENGTH = 2_000
_MOST_BYTES = 100_000


def summarize(error: BaseException, named: bool = True) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ raised>"
    if named:
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return codec.storable(text, _SUMMARY_LENGTH)


def record(error: BaseException) -> dict[str, Any]:
    kind, arguments = type(error), list(error.args)
    return {
        "class": [kind.__module__, kind.__qualname__],
        "summary": summarize(error),
        "args": arguments if _survives(arguments) else [summarize(error, named=False)],
        "attributes": {key: value for key, value in vars(error).items() if _survives(value)},
    }


def rebuild(recorded: dict[str, Any]) -> Exception:
    """An error of the same class that says the same, or else a `StepFailed`.

    Only classes that are already loaded are tried: a row must not make us import anything.
    """
    for kind in _subclasses(Exception):
        if [kind.__module__, kind.__qualname__] == recorded["class"]:
            for make in (kind, lambda *args, kind=kind: kind.__new__(kind, *args)):
                with suppress(Exception):
                    error: Exception = make(*recorded["args"])
                    vars(error).update(recorded["attributes"])
                    if summarize(error) == recorded["summary"]:
                        return error
    return StepFailed(recorded["summary"])


def _survives(value: object) -> bool:
    """Whether it would come back from the database as it is."""
    try:
        text = codec.encode(value, "it")
        return len(text) < _MOST_BYTES and bool(json.loads(text) == value)
    except Exception:
        return False


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    """The newest first, since a class that a function defines is made anew in each run."""
    yield kind
    for subclass in reversed(kind.__subclasses__()):
        yield from _subclasses(subclass)
