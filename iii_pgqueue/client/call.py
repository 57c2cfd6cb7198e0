"""A job that is not yet enqueued, and the options that it will be enqueued with."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, Generic, Literal, TypedDict

from iii_pgqueue import codec
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt, Result_co
from iii_pgqueue.db import enqueue
from iii_pgqueue.db.enqueue import Duration, NewJob
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op, twins


class BatchOptions(TypedDict, total=False):
    queue: str | None
    connection: object
    delay: Duration | None
    run_at: datetime | None
    priority: int
    metadata: Mapping[str, Any] | None
    expires_in: Duration | None


class EnqueueOptions(BatchOptions, total=False):
    dedupe_key: object
    dedupe_for: Duration | None
    dedupe_until: Literal["started", "finished"] | None
    debounce: Duration | None
    debounce_max: Duration | None


class Template:
    """A function and enqueue options, checked once for all the calls that share them."""

    __slots__ = ("connection", "deduplicated", "kind", "metadata", "options", "producer")

    def __init__(self, producer: Producer, function_id: str, options: Mapping[str, Any]) -> None:
        self.producer = producer
        self.options = MappingProxyType(options)
        rest = dict(options)
        queue = rest.pop("queue", None)
        self.connection = rest.pop("connection", None)
        self.metadata = rest.pop("metadata", None)
        self.kind = producer.kind(function_id, queue, enqueue.settings(**rest))
        self.deduplicated = rest.get("dedupe_key") is not None


class Call(Generic[Result_co]):
    """What `bind` returns. Its arguments are already checked and copied."""

    __slots__ = ("_template", "_text")

    def __init__(self, template: Template, text: str) -> None:
        self._template = template
        self._text = text

    def __repr__(self) -> str:
        return f"<Call {self.function_id!r}>"

    @property
    def function_id(self) -> str:
        return self._template.kind.function_id

    @property
    def queue(self) -> str:
        return self._template.kind.queue

    @property
    def payload(self) -> Any:
        """The JSON value that will be stored."""
        return codec.decode(self._text)

    @property
    def options(self) -> Mapping[str, Any]:
        """What was given to `using`."""
        return self._template.options

    def _enqueue(self) -> Op[Receipt[Result_co]]:
        """Add the job, and return its receipt."""
        template, producer = self._template, self._template.producer
        target = producer.router.target(template.connection)
        job = self.as_job(producer.router.job_id())
        return producer.send(target, job, template.deduplicated)

    enqueue, enqueue_async = twins(_enqueue)

    def as_job(self, parent: str | None) -> NewJob:
        """A new job each time, which the `on_enqueue` hooks have seen."""
        template = self._template
        return template.producer.encoded_job(template.kind, self._text, template.metadata, parent)

    def as_child(self, parent: str) -> NewJob:
        if self._template.deduplicated:
            raise InvalidInput(
                f"the call of {self.function_id!r} has a dedupe_key, so it might stand for a job "
                "that is not this job's child; a child is enqueued only once without one"
            )
        if self._template.connection is not None:
            raise InvalidInput(
                f"the call of {self.function_id!r} has a connection, but a child is enqueued in "
                "its parent's transaction"
            )
        return self.as_job(parent)

    def rebuild_result(self, value: Any) -> Result_co:
        registry = self._template.producer.router.registry
        result: Result_co = registry.rebuild_result(self.function_id, value)
        return result
