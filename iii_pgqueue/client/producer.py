"""Turns payloads into jobs, and sends them where the caller's other effects go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, TypeAlias

from iii_pgqueue import codec
from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.registry import EnqueueRequest
from iii_pgqueue.client.receipt import Receipt, receipt_for
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import enqueue, receipts
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.enqueue import Kind, NewJob
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op

_BUFFERED_JOBS = 1000

Insert: TypeAlias = Callable[[Iterator[NewJob]], Op[dict[str, str]]]
"""Adds jobs. For each duplicate, it returns the job that has its dedupe key."""


class Producer:
    def __init__(self, router: Router) -> None:
        self.router = router
        self._registry = router.registry
        self.around_send: Callable[[Iterator[NewJob], Insert], Op[dict[str, str]]] | None = None
        """For tracing: it gets the jobs of each enqueue, and must pass them on to the `Insert`."""

    def kind(self, function_id: str, queue: str | None, settings: str | None) -> Kind:
        function_id = codec.name(function_id, "function_id")
        if queue is not None:
            return Kind(codec.name(queue, "queue"), function_id, settings)
        if function_id not in self._registry.handlers:
            raise InvalidInput(
                f"function {function_id!r} is not registered in this process, so its queue is "
                "unknown here: pass queue=..."
            )
        return Kind(self._registry.handlers[function_id].queue, function_id, settings)

    def job(
        self, kind: Kind, payload: Any, metadata: Mapping[str, Any] | None, parent: str | None
    ) -> NewJob:
        extras = self._metadata(kind, payload, metadata)
        return NewJob(
            kind, receipts.new(), codec.encode(payload, "the payload"), parent or "", extras
        )

    def encoded_job(
        self, kind: Kind, text: str, metadata: Mapping[str, Any] | None, parent: str | None
    ) -> NewJob:
        """Like `job`, for a payload that is already checked JSON text."""
        payload = codec.decode(text) if self._registry.on_enqueue else None
        extras = self._metadata(kind, payload, metadata)
        return NewJob(kind, receipts.new(), text, parent or "", extras)

    def _metadata(self, kind: Kind, payload: Any, metadata: Mapping[str, Any] | None) -> str:
        if metadata is not None and not isinstance(metadata, Mapping):
            raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
        if self._registry.on_enqueue:
            request = EnqueueRequest(kind.function_id, kind.queue, payload, dict(metadata or {}))
            for hook in self._registry.on_enqueue:
                hook(request)
            metadata = request.metadata
        return codec.encode(metadata, "metadata") if metadata else ""

    def enqueue(
        self,
        function_id: str,
        payload: Any,
        *,
        queue: str | None = None,
        connection: object = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Op[Receipt[Any]]:
        kind = self.kind(function_id, queue, enqueue.settings(**options))
        return self.one(kind, payload, connection, metadata)

    def enqueue_many(
        self,
        function_id: str,
        payloads: Iterable[Any],
        *,
        queue: str | None = None,
        connection: object = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Op[list[Receipt[Any]]]:
        if "dedupe_key" in options:
            raise TypeError("enqueue_many takes no dedupe_key")
        kind = self.kind(function_id, queue, enqueue.settings(**options))
        made: list[Receipt[Any]] = []

        def keep(id: str) -> None:  # while the server stores the chunk before
            made.append(receipt_for(self.router, kind.function_id, id))

        yield from self.many(kind, payloads, connection, metadata, keep)
        return made

    def one(
        self,
        kind: Kind,
        payload: Any,
        connection: object,
        metadata: Mapping[str, Any] | None = None,
    ) -> Op[Receipt[Any]]:
        target = self.router.target(connection)
        job = self.job(kind, payload, metadata, self.router.job_id())
        return self.send(target, job)

    def send(self, target: Executor, job: NewJob) -> Op[Receipt[Any]]:
        if self.around_send is None:
            id = yield from _insert_one(target, job)
        else:

            def insert(jobs: Iterator[NewJob]) -> Op[dict[str, str]]:
                return {job.id: (yield from _insert_one(target, next(jobs)))}

            id = (yield from self.around_send(iter([job]), insert))[job.id]
        return receipt_for(self.router, job.kind.function_id, id)

    def many(
        self,
        kind: Kind,
        payloads: Iterable[Any],
        connection: object,
        metadata: Mapping[str, Any] | None,
        on_receipt: Callable[[str], object],
    ) -> Op[None]:
        """The receipts are void unless this returns."""
        if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
            raise InvalidInput(
                f"payloads must be a list or the like, not {type(payloads).__name__}"
            )
        target, parent = self.router.target(connection), self.router.job_id()

        def encoded() -> Iterator[NewJob]:
            for index, payload in enumerate(payloads):
                try:
                    job = self.job(kind, payload, metadata, parent)
                except InvalidInput as error:
                    raise error.at(index) from None
                on_receipt(job.id)
                yield job

        yield from self.send_all(target, encoded())

    def send_all(self, target: Executor, jobs: Iterator[NewJob]) -> Op[dict[str, str]]:
        """All or none. For each duplicate, returns the job that has its dedupe key."""
        if self.around_send is None:
            return _insert_all(target, jobs)
        return self.around_send(jobs, partial(_insert_all, target))


def _insert_one(target: Executor, job: NewJob) -> Op[str]:
    deduplicated = enqueue.is_deduplicated(job.kind)
    if type(target) is Attempt and not deduplicated and target.buffer_jobs([job]):
        return job.id
    return (yield from enqueue.insert_one(target, job))


def _insert_all(target: Executor, jobs: Iterator[NewJob]) -> Op[dict[str, str]]:
    first: list[NewJob] = []
    if type(target) is Attempt:
        first = list(islice(jobs, _BUFFERED_JOBS))
        has_keys = any(map(enqueue.is_deduplicated, {job.kind for job in first}))
        if not has_keys and 0 < len(first) < _BUFFERED_JOBS and target.buffer_jobs(first):
            return {}
    return (yield from enqueue.insert_all(target, chain(first, jobs)))
