"""Queues: their settings, and pausing and deleting them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.config import QueueConfig
from iii_pgqueue.db.call import Call, Executor, ask, os_user
from iii_pgqueue.sync_async import Op


@dataclass(frozen=True, slots=True)
class QueueChange:
    queue: str
    added: bool
    changes: dict[str, list[Any]]
    """Each setting that differs, as `[stored, wanted]`."""


def add_missing(target: Executor, queues: Iterable[QueueConfig]) -> Op[list[QueueChange]]:
    """Add the queues that the database lacks, and report those whose settings differ."""
    wanted = codec.dumps([asdict(queue) for queue in queues])
    differences = yield from ask(target, "_configure", wanted, os_user(), "add")
    return [QueueChange(**each) for each in differences]


def group_fields(target: Executor) -> Op[dict[str, str | None]]:
    """For each queue, the payload field that its jobs must have, if there is one."""
    return ask(target, "_group_fields")


def status(target: Executor, queue: str) -> Op[dict[str, Any]]:
    """The answer of `iii::queue::status`."""
    return ask(target, "_queue_status", codec.name(queue, "queue"))


def set_paused(target: Executor, queue: str, paused: bool, actor: str | None = None) -> Op[bool]:
    """Returns whether that changed anything."""
    call = Call("_set_paused", codec.name(queue, "queue"), str(paused), actor or os_user())
    return (yield from target.call(call)) == "true"


def delete(target: Executor, queue: str, actor: str | None = None) -> Op[None]:
    """Raises `InvalidInput`, with every obstacle, unless the queue holds nothing."""
    yield from target.call(Call("_delete_queue", codec.name(queue, "queue"), actor or os_user()))
