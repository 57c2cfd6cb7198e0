"""What `@iii.function` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import update_wrapper
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from iii_pgqueue.client.producer import Producer
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.sync_async import Op, twins

Payload = TypeVar("Payload")
Result = TypeVar("Result")


class BatchOptions(TypedDict, total=False):
    queue: str | None
    connection: object
    delay: Duration | None
    run_at: datetime | None
    priority: int
    metadata: Mapping[str, Any] | None


class EnqueueOptions(BatchOptions, total=False):
    dedupe_key: object
    dedupe_for: Duration | None


class Function(Generic[Payload, Result]):
    """A registered handler. Calling it runs it here and now, like any function."""

    def __init__(self, producer: Producer, id: str, function: Callable[[Payload], Result]) -> None:
        update_wrapper(self, function, updated=())
        self._producer = producer
        self._function = function
        self.id = id

    def __repr__(self) -> str:
        return f"<Function {self.id!r}>"

    def __call__(self, payload: Payload) -> Result:
        return self._function(payload)

    def _enqueue(self, payload: Payload, **options: Unpack[EnqueueOptions]) -> Op[str]:
        """See `Client.enqueue`."""
        return self._producer.enqueue(self.id, payload, **options)

    enqueue, enqueue_async = twins(_enqueue)

    def _enqueue_many(
        self, payloads: Iterable[Payload], **options: Unpack[BatchOptions]
    ) -> Op[list[str]]:
        """See `Client.enqueue_many`."""
        return self._producer.enqueue_many(self.id, payloads, **options)

    enqueue_many, enqueue_many_async = twins(_enqueue_many)
