"""Turns payloads into jobs, and sends them where the caller's other effects go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.registry import EnqueueRequest
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import enqueue, receipts
from iii_pgqueue.db.enqueue import Kind, NewJob
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op

_BUFFERED_JOBS = 1000


class Producer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._registry = router.registry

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
        if metadata is not None and not isinstance(metadata, Mapping):
            raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
        if self._registry.on_enqueue:
            request = EnqueueRequest(kind.function_id, kind.queue, payload, dict(metadata or {}))
            for hook in self._registry.on_enqueue:
                hook(request)
            metadata = request.metadata
        extras = codec.encode(metadata, "metadata") if metadata else ""
        return NewJob(
            kind, receipts.new(), codec.encode(payload, "the payload"), parent or "", extras
        )

    def enqueue(
        self,
        function_id: str,
        payload: Any,
        *,
        queue: str | None = None,
        connection: object = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Op[str]:
        kind = self.kind(function_id, queue, enqueue.settings(**options))
        return self.one(kind, payload, connection, metadata, options.get("dedupe_key") is not None)

    def enqueue_many(
        self,
        function_id: str,
        payloads: Iterable[Any],
        *,
        queue: str | None = None,
        connection: object = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Op[list[str]]:
        if "dedupe_key" in options:
            raise TypeError("enqueue_many takes no dedupe_key")
        kind = self.kind(function_id, queue, enqueue.settings(**options))
        made: list[str] = []
        yield from self.many(kind, payloads, connection, metadata, made.append)
        return made

    def one(
        self,
        kind: Kind,
        payload: Any,
        connection: object,
        metadata: Mapping[str, Any] | None = None,
        deduplicated: bool = False,
    ) -> Op[str]:
        target = self._router.target(connection)
        job = self.job(kind, payload, metadata, self._router.job_id())
        if type(target) is Attempt and not deduplicated and target.buffer_jobs([job]):
            return job.id
        return (yield from enqueue.insert_one(target, job))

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
        target, parent = self._router.target(connection), self._router.job_id()

        def encoded() -> Iterator[NewJob]:
            for index, payload in enumerate(payloads):
                try:
                    job = self.job(kind, payload, metadata, parent)
                except InvalidInput as error:
                    raise error.at(index) from None
                on_receipt(job.id)
                yield job

        jobs = encoded()
        first: list[NewJob] = []
        if type(target) is Attempt:
            first = list(islice(jobs, _BUFFERED_JOBS))
            if 0 < len(first) < _BUFFERED_JOBS and target.buffer_jobs(first):
                return
        yield from enqueue.insert_all(target, chain(first, jobs))
