"""Turns payloads into jobs, and sends them where the caller's other effects go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from iii_pgqueue import codec, receipts
from iii_pgqueue.attempt import Attempt
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.registry import EnqueueRequest
from iii_pgqueue.router import Router
from iii_pgqueue.steps import Op
from iii_pgqueue.store import enqueue
from iii_pgqueue.store.enqueue import Kind, NewJob

_BUFFERED_JOBS = 1000


class Producer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._registry = router.registry

    def kind(self, function_id: str, queue: str | None, settings: str | None) -> Kind:
        function_id = codec.name(function_id, "function_id")
        if queue is not None:
            return codec.name(queue, "queue"), function_id, settings
        if function_id not in self._registry.handlers:
            raise InvalidInput(
                f"function {function_id!r} is not registered in this process, so its queue is "
                "unknown here: pass queue=..."
            )
        return self._registry.handlers[function_id].queue, function_id, settings

    def job(
        self, kind: Kind, payload: Any, metadata: Mapping[str, Any] | None, parent: str | None
    ) -> NewJob:
        if metadata is not None and not isinstance(metadata, Mapping):
            raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
        if self._registry.on_enqueue:
            request = EnqueueRequest(kind[1], kind[0], payload, dict(metadata or {}))
            for hook in self._registry.on_enqueue:
                hook(request)
            metadata = request.metadata
        extras = codec.encode(metadata, "metadata") if metadata else ""
        return kind, receipts.new(), codec.encode(payload, "the payload"), parent or "", extras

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
            return job[1]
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
                on_receipt(job[1])
                yield job

        jobs = encoded()
        first: list[NewJob] = []
        if type(target) is Attempt:
            first = list(islice(jobs, _BUFFERED_JOBS))
            if 0 < len(first) < _BUFFERED_JOBS and target.buffer_jobs(first):
                return
        yield from enqueue.insert_all(target, chain(first, jobs))
