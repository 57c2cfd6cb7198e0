"""Catches an `@iii.function` that was written as if it were a task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from iii_pgqueue.client.typed.annotations import first_beyond_json, resolve
from iii_pgqueue.errors import InvalidInput

_USE_TASK = "use @iii.task, which takes named arguments and rebuilds their types"


def payload_check(
    id: str, function: Callable[..., Any], local: Mapping[str, Any]
) -> Callable[[Any], None] | None:
    """Refuse a function that can't take one JSON payload.

    Where only a payload can tell, this returns what checks one. It raises `InvalidInput`.
    """
    try:
        # A decorator may add or convert arguments, so only the outermost signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some built-ins have none
        return None
    try:
        (first,) = signature.bind(None).arguments
    except TypeError:
        raise InvalidInput(
            f"function {id!r} is called with one payload, which can't satisfy "
            f"({', '.join(signature.parameters)}): {_USE_TASK}"
        ) from None
    unread = [] if hasattr(function, "__wrapped__") else [signature.parameters[first].annotation]
    others = signature.parameters.keys() - {first}

    def check_annotation() -> None:
        for annotation in unread:
            try:
                kind = first_beyond_json(resolve(annotation, function, local))
            except (NameError, AttributeError, SyntaxError, TypeError):
                return
            if kind is not None:
                raise InvalidInput(
                    f"function {id!r} gets plain JSON, so {first} will hold no {kind.__name__}: "
                    f"{_USE_TASK}"
                )
        unread.clear()

    def check(payload: Any) -> None:
        if unread:
            # Its class was defined later than the function, or is for a type checker alone.
            check_annotation()
            unread.clear()
        if isinstance(payload, dict) and first in payload and not others.isdisjoint(payload):
            raise InvalidInput(
                f"function {id!r} would get this whole payload as {first}, though its keys name "
                f"the parameters: {_USE_TASK}"
            )

    check_annotation()
    return check if others or unread else None
