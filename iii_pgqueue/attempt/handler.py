"""A registered function, and how it is to be run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any


@dataclass(frozen=True, slots=True)
class Handler:
    id: str
    function: Callable[[Any], Any]
    queue: str = "default"
    is_async: bool = False
    timeout: float | EllipsisType | None = ...
    """Seconds; None for no limit; `...` for the queue's."""
    atomic: bool = True
    """Whether a framework makes its ORM's writes part of the job's transaction."""
    wants_receipt: bool = False
