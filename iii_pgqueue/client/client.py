"""The public API."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload
from uuid import UUID

from iii_pgqueue import codec
from iii_pgqueue.attempt import Attempt, Job
from iii_pgqueue.attempt.lifespan import Lifespan
from iii_pgqueue.attempt.registry import EnqueueRequest
from iii_pgqueue.client import schedules, topics
from iii_pgqueue.client.call import Call, enqueue_all
from iii_pgqueue.client.erase import erase
from iii_pgqueue.client.function import Function, Payload, Registered, Result
from iii_pgqueue.client.internals import Internals
from iii_pgqueue.client.receipt import Receipt, wait
from iii_pgqueue.client.register_trigger import register_trigger
from iii_pgqueue.client.registration import (
    HandlerOptions,
    TaskOptions,
    add_function,
    add_task,
    handler_fields,
)
from iii_pgqueue.client.request_keys import check_keys
from iii_pgqueue.client.task import P, T, Task, TaskDecorator
from iii_pgqueue.client.trigger import builtin_handlers, trigger
from iii_pgqueue.config import ConfigSource, resolve_database_url
from iii_pgqueue.db import jobs, receipts, steps
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.errors import IIIError, InvalidInput
from iii_pgqueue.sync_async import Op, run, run_async, twins
from iii_pgqueue.worker.settings import GRACE_SECONDS, MAX_CONNECTIONS, MAX_RUNNING, Settings

if TYPE_CHECKING:
    from iii_pgqueue.worker.embedded import Embedded

EnqueueHook = TypeVar("EnqueueHook", bound=Callable[[EnqueueRequest], object])
LifespanHook = TypeVar("LifespanHook", bound=Callable[[], object])
JobHook = TypeVar("JobHook", bound=Callable[[Job], Iterator[None] | AsyncIterator[None]])


@dataclass(frozen=True, slots=True)
class InitOptions:
    worker_name: str | None = None
    config: ConfigSource = None
    """The path of `iii-config.yaml`, or what it would hold."""
    state: Literal["transactional", "immediate"] = "transactional"
    """With `immediate`, as in iii, a handler's state writes and enqueues commit at once."""


def register_worker(address: str | None = None, options: InitOptions | None = None) -> Client:
    """A client. It opens no connection and starts nothing, so it is safe to make on import."""
    return Client(address, options)


class Client:
    def __init__(self, address: str | None = None, options: InitOptions | None = None) -> None:
        if not isinstance(options, InitOptions | None):
            raise InvalidInput("options must be InitOptions(worker_name=..., config=...)")
        self.options = options or InitOptions()
        url = None if address is None else resolve_database_url(address)
        self.internals = Internals(url, self.options.config, self.options.worker_name)
        self.state = self.internals.state
        self._registry = self.internals.registry
        if self.options.state not in ("transactional", "immediate"):
            raise InvalidInput('state must be "transactional" or "immediate"')
        self._registry.immediate = self.options.state == "immediate"
        self._router = self.internals.router
        self._producer = self.internals.producer
        self.schedules = schedules.Schedules(self._producer)
        self._embedded: Embedded | None = None
        for handler in builtin_handlers(self.internals):
            self._registry.add_handler(handler)

    @overload
    def task(
        self, id: Callable[P, Result], /, **options: Unpack[TaskOptions]
    ) -> Task[P, Result]: ...
    @overload
    def task(self, id: str | None = None, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, id: Any = None, **options: Unpack[TaskOptions]) -> Any:
        """Register a function with typed arguments. The id defaults to its dotted path."""
        if callable(id):
            return self.task(**options)(id)
        fields = handler_fields(self._producer, options)
        return lambda function: self._add(add_task(self._producer, id, function, fields))

    def function(
        self,
        id: str,
        queue: str = "default",
        timeout: Duration | EllipsisType | None = ...,
        **options: Unpack[HandlerOptions],
    ) -> Callable[[Callable[[Payload], Result]], Function[Payload, Result]]:
        """Register a handler. `timeout` overrides the queue's, and None means no limit."""
        if callable(id):
            raise InvalidInput('a function needs an id, as in @iii.function("emails::send")')
        id = codec.name(id, "the function's id")
        fields = handler_fields(self._producer, {"queue": queue, "timeout": timeout, **options})
        return lambda function: self._add(add_function(self._producer, id, function, fields))

    def register_function(
        self, id: str, handler: Callable[[Payload], Result], **description: Any
    ) -> Function[Payload, Result]:
        """As in iii. An object payload arrives with the job's `messageReceiptId` added to it."""
        descriptive = "description", "metadata", "request_format", "response_format"
        check_keys(description, "register_function", descriptive)
        id = codec.name(id, "the function's id")
        return self._add(add_function(self._producer, id, handler, {"wants_receipt": True}))

    def _add(self, registered: T) -> T:
        self._declared()
        return registered

    def on_enqueue(self, hook: EnqueueHook) -> EnqueueHook:
        """Call `hook(request)` before each enqueue. It may edit `request.metadata`."""
        self._registry.on_enqueue.append(hook)
        return hook

    def around_job(self, hook: JobHook) -> JobHook:
        """Run each handler at the `yield` of the generator `hook(job)`."""
        yields: bool = inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)
        if not yields:
            raise InvalidInput(
                "an around_job hook must be a `def` or an `async def` that yields once"
            )
        self._registry.around_job.append(hook)
        return hook

    def lifespan(self, function: LifespanHook) -> LifespanHook:
        """Run each worker process at the `yield` of this generator, a `def` or an `async def`.

        What it yields is `current_job().resources`.
        """
        if self._embedded is not None and self._embedded.running:
            raise IIIError("a lifespan must be registered before the worker starts")
        Lifespan(function).require_same_as(self._registry.lifespan)
        self._registry.lifespan = function
        return function

    def _enqueue(
        self,
        function_id: str,
        payload: Any,
        *,
        queue: str | None = None,
        connection: object = None,
        delay: Duration | None = None,
        run_at: datetime | None = None,
        priority: int = 0,
        dedupe_key: object = None,
        dedupe_for: Duration | None = None,
        dedupe_until: Literal["started", "finished"] | None = None,
        debounce: Duration | None = None,
        debounce_max: Duration | None = None,
        expires_in: Duration | None = None,
        group: str | int | UUID | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Op[Receipt[Any]]:
        """Add a job, and return its receipt. On `connection`, it commits when that does."""
        return self._producer.enqueue(
            function_id,
            payload,
            queue=queue,
            connection=connection,
            metadata=metadata,
            delay=delay,
            run_at=run_at,
            priority=priority,
            dedupe_key=dedupe_key,
            dedupe_for=dedupe_for,
            dedupe_until=dedupe_until,
            debounce=debounce,
            debounce_max=debounce_max,
            expires_in=expires_in,
            group=group,
        )

    enqueue, enqueue_async = twins(_enqueue)

    def _enqueue_many(
        self,
        function_id: str,
        payloads: Iterable[Any],
        *,
        queue: str | None = None,
        connection: object = None,
        delay: Duration | None = None,
        run_at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        group: str | int | UUID | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Op[list[Receipt[Any]]]:
        """Add a job for each payload, all or none, and return their receipts in order."""
        return self._producer.enqueue_many(
            function_id,
            payloads,
            queue=queue,
            connection=connection,
            metadata=metadata,
            delay=delay,
            run_at=run_at,
            priority=priority,
            expires_in=expires_in,
            group=group,
        )

    enqueue_many, enqueue_many_async = twins(_enqueue_many)

    def enqueue_all(
        self, calls: Iterable[Call[T]], *, connection: object = None
    ) -> list[Receipt[T]]:
        """Add the calls of any tasks, all or none, and return their receipts in order."""
        return run(enqueue_all(self._producer, calls, connection))

    async def enqueue_all_async(
        self, calls: Iterable[Call[T]], *, connection: object = None
    ) -> list[Receipt[T]]:
        return await run_async(enqueue_all(self._producer, calls, connection))

    def _job(self, receipt: str, *, connection: object = None) -> Op[JobRecord | None]:
        """The job's row in `iii.job_status`."""
        return jobs.find(self._router.reader(connection), receipts.parse(receipt))

    job, job_async = twins(_job)

    def _wait(self, receipt: str, timeout: Duration | None = None) -> Op[Any]:
        """The job's result. Raises `JobFailed` if it is dead or cancelled, or `TimeoutError`."""
        return wait(self._router, receipt, timeout)

    wait, wait_async = twins(_wait)

    def _cancel(
        self, receipt: str, running: bool = False, *, connection: object = None
    ) -> Op[bool]:
        """Cancel a waiting job or, with `running`, a running one. Returns whether it was."""
        receipt, target = receipts.parse(receipt), self._router.target(connection)
        if type(target) is Attempt and target.id == receipt:
            target = target.context  # its own transaction would be rolled back by the cancel
        return jobs.cancel(target, receipt, running)

    cancel, cancel_async = twins(_cancel)

    def _erase(
        self,
        receipts: str | UUID | Iterable[str | UUID] | EllipsisType = ...,
        *,
        payload: Any = ...,
        metadata: Mapping[str, Any] | EllipsisType = ...,
        group: str | int | UUID | EllipsisType = ...,
        queue: str | EllipsisType = ...,
        function_id: str | EllipsisType = ...,
        connection: object = None,
    ) -> Op[int]:
        """Remove every copy of the values and errors of the jobs that meet all these conditions.

        It cancels those that have not ended, and any parent that needs them. Returns how many.
        """
        values = {"receipts": receipts, "payload": payload, "metadata": metadata, "group": group}
        return erase(self._router, connection, queue=queue, function_id=function_id, **values)

    erase, erase_async = twins(_erase)

    def _signal(
        self,
        receipt: str,
        name: str,
        data: Any = None,
        *,
        dedupe_key: object = None,
        connection: object = None,
    ) -> Op[bool]:
        """Send a job a signal for its `wait_for`. False if it has completed or was cancelled."""
        receipt, name = receipts.parse(receipt), codec.name(name, "the signal's name")
        key = None if dedupe_key is None else codec.name(dedupe_key, "dedupe_key")
        text = codec.encode(data, "the signal's data")
        return steps.send_signal(self._router.target(connection), receipt, name, text, key)

    signal, signal_async = twins(_signal)

    def _trigger(self, request: Mapping[str, Any], connection: object = None) -> Op[Any]:
        """iii's `trigger({"function_id", "payload", "action"})`."""
        return trigger(self.internals, request, connection)

    trigger, trigger_async = twins(_trigger)

    def schedule(
        self,
        name: str,
        cron: str,
        function_id: str | Registered | Call[Any],
        payload: Any = None,
        *,
        queue: str | None = None,
        timezone: str = "UTC",
        overlap: bool = True,
    ) -> None:
        """Enqueue one job at each tick, for as long as a live worker declares this.

        It takes a function or its id, a task with its arguments as a dict, or what `bind` returns.
        """
        timetable = schedules.checked_timetable(cron, timezone)
        schedules.declare(self._producer, name, timetable, function_id, payload, queue, overlap)
        self._declared()

    def subscribe(
        self, topic: str, function: str | Registered, *, queue: str | None = None
    ) -> None:
        """Give the function a job for each message of the topic, until it is unsubscribed."""
        topics.subscribe(self._producer, topic, function, queue)
        self._declared()

    def _publish(
        self,
        topic: str,
        payload: Any,
        *,
        connection: object = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Op[list[Receipt[Any]]]:
        """Add a job for each subscriber, all or none, and return their receipts by function id."""
        return topics.publish(self._producer, topic, payload, connection, metadata)

    publish, publish_async = twins(_publish)

    def register_trigger(self, request: Mapping[str, Any]) -> None:
        """iii's `cron` and `durable:subscriber` triggers."""
        register_trigger(self._producer, request)
        self._declared()

    def run(
        self,
        queues: Iterable[str] | None = None,
        burst: bool = False,
        *,
        max_running: int = MAX_RUNNING,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        """Work in this process until SIGTERM, Ctrl-C or `shutdown`.

        With `burst`, until nothing that it can run is running, due or awaiting a retry.
        """
        self._embed(
            self.internals.worker_settings(queues, burst, max_running, max_connections)
        ).run()

    def start(
        self,
        queues: Iterable[str] | None = None,
        *,
        max_running: int = MAX_RUNNING,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        """Work in background threads until `shutdown`."""
        self._embed(
            self.internals.worker_settings(queues, False, max_running, max_connections)
        ).start()

    @asynccontextmanager
    async def serve(
        self,
        queues: Iterable[str] | None = None,
        *,
        grace: Duration = GRACE_SECONDS,
        max_running: int = MAX_RUNNING,
        max_connections: int = MAX_CONNECTIONS,
    ) -> AsyncIterator[Any]:
        """Work during an `async with`, running async handlers on the caller's event loop.

        It gives what the lifespan yields. At its end, running jobs get `grace` to finish.
        """
        settings = replace(
            self.internals.worker_settings(queues, False, max_running, max_connections),
            grace=codec.seconds(grace, "grace"),
            event_loop=asyncio.get_running_loop(),
        )
        async with self._embed(settings).serve() as resources:
            yield resources

    def shutdown(self, grace: Duration | None = None) -> None:
        """Stop working, hand back what outlasts the grace, and close idle connections."""
        if self._embedded is not None:
            self._embedded.shutdown(None if grace is None else codec.seconds(grace, "grace"))
        self._router.close()

    def _embed(self, settings: Settings) -> Embedded:
        from iii_pgqueue.worker.embedded import Embedded

        if self._embedded is not None and self._embedded.running:
            raise IIIError("this client's worker is already running")
        self._embedded = Embedded(settings, self._registry)
        return self._embedded

    def _declared(self) -> None:
        if self._embedded is not None and self._embedded.running:
            self._embedded.worker.declared()
