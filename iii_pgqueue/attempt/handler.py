"""A registered function, and how it is to be run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Protocol, TypeVar

from iii_pgqueue.db.enqueue import NewJob

Result_co = TypeVar("Result_co", covariant=True)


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
    max_retries: int | None = None
    """Attempts in all. None, here and below, leaves it to the queue."""
    backoff: float | Callable[[int, BaseException], object] | None = None
    """Seconds for the first wait, or `fn(attempt, error)`, which gives each wait."""
    retry_on: tuple[type[BaseException], ...] | None = None
    """Any other exception from the handler sends the job to the dead letters at once."""
    on_dead: tuple[str, str] | None = None
    """The queue and the id of a function that is enqueued with the record of a job that dies."""
    encode_result: Callable[[Any], str | None] | None = None
    """Makes JSON text of what `function` returned, or None for null. It may raise `Reject`."""
    rebuild_result: Callable[[Any], Any] | None = None
    """Turns a stored result, already decoded, back into what `function` returned."""


class ChildCall(Protocol[Result_co]):
    """A job not yet enqueued, as far as `job.call` and `job.gather` need to know it."""

    def as_child(self, parent: str) -> NewJob:
        """Raises `InvalidInput` if it has a dedupe key or a connection."""

    def rebuild_result(self, value: Any) -> Result_co:
        """See `Handler.rebuild_result`."""
