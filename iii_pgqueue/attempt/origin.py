"""Where a handler was defined, which gives a task its id and tells a repeat from a clash."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Self

_PACKAGE = __name__.partition(".")[0] + "."


def caller() -> FrameType:
    """The nearest frame outside this package."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def dotted_path(function: object) -> str:
    """The same whether its file is imported or run as a script."""
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    module = getattr(named, "__module__", None)
    if module in ("__main__", "__mp_main__"):  # the latter, in a child of `multiprocessing`
        module = _importable_name(getattr(inspect.unwrap(named), "__globals__", None) or {})
    return f"{module}.{named.__qualname__}"


def _importable_name(script: dict[str, Any]) -> str:
    script = script if "__file__" in script else vars(sys.modules["__main__"])
    if script.get("__spec__") is not None:  # python -m
        return str(script["__spec__"].name)
    path = Path(script.get("__file__", "__main__")).absolute()
    names = [path.stem]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        names.insert(0, folder.name)
    return ".".join(names)


@dataclass(frozen=True, slots=True)
class Origin:
    function: Callable[..., Any]
    name: str
    named: bool
    """Whether `name` stands for this function alone. All lambdas, for one, share theirs."""
    file: str
    """The one that registered it."""
    load: object
    """That module's spec, which is a new object each time that the module is run."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        frame, inner = caller(), inspect.unwrap(function)
        named = inspect.isfunction(inner) and inner.__name__ != "<lambda>"
        if named and "<locals>" in inner.__qualname__:
            # An application's factory defines its handlers anew on each call, but the closures
            # that some other function has returned may each do something else.
            named = inner.__code__ in frame.f_code.co_consts
        file, load = frame.f_code.co_filename, frame.f_globals.get("__spec__")
        return cls(function, dotted_path(function), named, file, load)

    def repeats(self, known: Origin) -> bool:
        """Whether this is the same definition again, as when its module is reloaded."""
        reloaded = self.file == known.file and self.load is not known.load
        return self.name == known.name and (
            self.named or reloaded or self.function == known.function
        )
