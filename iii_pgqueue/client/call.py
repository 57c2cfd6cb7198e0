"""A job that is not yet enqueued, and the options that it will be enqueued with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Generic, Literal, TypedDict
from uuid import UUID

from iii_pgqueue import codec
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt, Result_co, receipt_for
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
    group: str | int | UUID | None


class EnqueueOptions(BatchOptions, total=False):
    dedupe_key: object
    dedupe_for: Duration | None
    dedupe_until: Literal["started", "finished"] | None
    debounce: Duration | None
    debounce_max: Duration | None


class Template:
    """A function and enqueue options, checked once for all the calls that share them."""

    __slots__ = ("connection", "kind", "metadata", "options", "producer")

    def __init__(self, producer: Producer, function_id: str, options: Mapping[str, Any]) -> None:
        self.producer = producer
        if isinstance(metadata := options.get("metadata"), Mapping):
            # A copy, since the caller may change theirs before the call is enqueued.
            options = {**options, "metadata": codec.decode(codec.encode(metadata, "metadata"))}
        self.options = MappingProxyType(options)
        rest = dict(options)
        queue = rest.pop("queue", None)
        self.connection = rest.pop("connection", None)
        self.metadata = rest.pop("metadata", None)
        self.kind = producer.kind(function_id, queue, enqueue.settings(**rest))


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
        return producer.send(target, job)

    enqueue, enqueue_async = twins(_enqueue)

    def as_job(self, parent: str | None) -> NewJob:
        """A new job each time, which the `on_enqueue` hooks have seen."""
        template = self._template
        return template.producer.encoded_job(template.kind, self._text, template.metadata, parent)

    def as_child(self, parent: str) -> NewJob:
        if enqueue.is_deduplicated(self._template.kind):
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


def enqueue_all(
    producer: Producer, calls: Iterable[Call[Result_co]], connection: object
) -> Op[list[Receipt[Result_co]]]:
    if isinstance(calls, str | bytes | Mapping) or not isinstance(calls, Iterable):
        raise InvalidInput(f"calls must be a list or the like, not {type(calls).__name__}")
    router, rest = producer.router, iter(calls)
    parent = router.job_id()
    made: list[Receipt[Result_co]] = []
    try:
        head, shared = list(islice(rest, 1)), connection
    except InvalidInput as error:
        raise error.at(0, "calls") from None
    if shared is None and head and isinstance(head[0], Call):
        shared = head[0]._template.connection

    def jobs() -> Iterator[NewJob]:
        try:
            for call in chain(head, rest):
                if not isinstance(call, Call):
                    raise InvalidInput(f"expected what `bind` returns, not {type(call).__name__}")
                own = call._template.connection
                if (connection if own is None else own) is not shared:
                    raise InvalidInput("all the calls must have one connection, to commit together")
                job = call.as_job(parent)
                made.append(receipt_for(router, job.kind.function_id, job.id))
                yield job
        except InvalidInput as error:
            raise error.at(len(made)) from None

    try:
        existing = yield from producer.send_all(router.target(shared), jobs())
    except InvalidInput as error:
        raise error if error.index is None else error.at(error.index, "calls") from None
    if not existing:
        return made
    return [receipt_for(router, each._function_id, existing.get(each, each)) for each in made]
