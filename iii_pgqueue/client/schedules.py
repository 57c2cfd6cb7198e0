"""`iii.schedules`, and the declaration of schedules in code."""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt.declarations import Schedule
from iii_pgqueue.client.call import Call, Template
from iii_pgqueue.client.function import Function, Registered
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt, receipt_for
from iii_pgqueue.db import schedules
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.schedules import Definition, ScheduleRecord, Timetable
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op, twins

_PAGE = 2000
# A tick years later is no part of the request that stored its schedule.
_TRACE_KEYS = ("traceparent", "tracestate", "baggage", "sentry-trace")


class Schedules:
    def __init__(self, producer: Producer) -> None:
        self._router = producer.router
        self._declared = producer.router.registry.schedules

    def _put(
        self,
        name: str,
        cron: str,
        call: Call[Any],
        *,
        timezone: str = "UTC",
        overlap: bool = True,
        connection: object = None,
    ) -> Op[None]:
        """Create or replace a schedule, which any worker fires until it is deleted."""
        name = codec.name(name, "the name")
        if not isinstance(call, Call):
            raise InvalidInput(
                f"a schedule takes a call, such as report.bind(7), not {type(call).__name__}"
            )
        if name in self._declared:
            raise InvalidInput(f"schedule {name!r} is declared in code; choose another name")
        timetable = checked_timetable(cron, timezone)
        if timetable.parse().after(datetime.now().astimezone()) is None:
            raise InvalidInput(f"cron expression {cron!r} has no tick in the future")
        _check_options(call.options, overlap)
        job = call.as_job(None)
        metadata = codec.decode(job.metadata) or {}
        for key in set(_TRACE_KEYS) - set(call.options.get("metadata") or ()):
            metadata.pop(key, None)
        queue, function_id, settings = job.kind
        extras = codec.encode(metadata, "metadata")
        definition = Definition(
            name, timetable, function_id, queue, job.payload, extras, settings, overlap
        )
        given = call.options.get("connection") if connection is None else connection
        return schedules.put(self._router.target(given), definition)

    put, put_async = twins(_put)

    def _get(self, name: str, *, connection: object = None) -> Op[ScheduleRecord | None]:
        """The schedule's row in `iii.schedules`."""
        target = self._router.reader(connection)
        rows = yield from schedules.page(target, 1, name=codec.name(name, "the name"))
        return ScheduleRecord.from_json(rows[0]) if rows else None

    get, get_async = twins(_get)

    def _list(
        self, prefix: str = "", *, connection: object = None
    ) -> Op[builtins.list[ScheduleRecord]]:
        """The schedules whose names start with `prefix`, by name."""
        prefix = prefix if prefix == "" else codec.name(prefix, "prefix")
        target = self._router.reader(connection)
        found: builtins.list[ScheduleRecord] = []
        while True:
            after = found[-1].name if found else None
            rows = yield from schedules.page(target, _PAGE, prefix=prefix, after=after)
            found += map(ScheduleRecord.from_json, rows)
            if len(rows) < _PAGE:
                return found

    list, list_async = twins(_list)

    def _pause(self, name: str, *, connection: object = None) -> Op[bool]:
        """Fire no ticks until `resume`. Returns whether it was running."""
        name, target = yield from self._find(name, connection)
        return (yield from schedules.set_paused(target, name, True))

    pause, pause_async = twins(_pause)

    def _resume(self, name: str, *, connection: object = None) -> Op[bool]:
        """Go on from the next tick. Returns whether it was paused."""
        name, target = yield from self._find(name, connection)
        return (yield from schedules.set_paused(target, name, False))

    resume, resume_async = twins(_resume)

    def _run_now(self, name: str, *, connection: object = None) -> Op[Receipt[Any]]:
        """Enqueue the schedule's job, even if it is paused. Its ticks go on as before."""
        name, target = yield from self._find(name, connection)
        function_id, receipt = yield from schedules.run_now(target, name)
        return receipt_for(self._router, function_id, receipt)

    run_now, run_now_async = twins(_run_now)

    def _delete(self, name: str, *, connection: object = None) -> Op[bool]:
        """Delete a stored schedule, but no job that it has made. Returns whether there was one."""
        name = codec.name(name, "the name")
        if name in self._declared:
            raise InvalidInput(
                f"schedule {name!r} is declared in code; pause it, or remove it there"
            )
        return schedules.delete(self._router.target(connection), name)

    delete, delete_async = twins(_delete)

    def _find(self, name: str, connection: object) -> Op[tuple[str, Executor]]:
        """A schedule in code has no row until a worker has started, which a test never does."""
        name, target = codec.name(name, "the name"), self._router.target(connection)
        if (declared := self._declared.get(name)) is not None:
            rows = yield from schedules.page(target, 1, width=0, name=name)
            if not rows:
                yield from schedules.declare(target, declared.definition, declared.queue(), False)
        return name, target


def checked_timetable(cron: str, timezone: str, iii_trigger: bool = False) -> Timetable:
    for what, value in ("a cron expression", cron), ("a time zone", timezone):
        if not isinstance(value, str):
            raise InvalidInput(f"{what} is text, not {type(value).__name__}")
    cron, timezone = codec.name(cron, "the cron expression"), codec.name(timezone, "the time zone")
    timetable = Timetable(cron, timezone, iii_trigger)
    timetable.parse()
    return timetable


def declare(
    producer: Producer,
    name: str,
    timetable: Timetable,
    function: str | Registered | Call[Any],
    payload: Any = None,
    queue: str | None = None,
    overlap: bool = True,
) -> None:
    """Add a schedule to the registry, from which workers store and fire it."""
    name, registry = codec.name(name, "the name"), producer.router.registry
    if registry.integration.in_request():
        warnings.warn(
            f"iii.schedule({name!r}) was called in a web request, but only workers declare "
            "schedules, so it will not fire: use iii.schedules.put",
            RuntimeWarning,
            stacklevel=3,
        )
    settings: str | None = None
    metadata: Mapping[str, Any] = {}
    if isinstance(function, Function):
        function = function.bind(payload)
    elif isinstance(function, Registered):
        if not isinstance(payload, Mapping | None):
            raise InvalidInput("a task's payload is a dict of its arguments, by name")
        function = function.bind(**payload or {})  # type: ignore[attr-defined]
    elif isinstance(function, Call) and payload is not None:
        raise InvalidInput("a call has its payload already")
    if isinstance(function, Call):
        _check_options(function.options, overlap)
        template = Template(producer, function.function_id, function.options)
        function_id, payload = function.function_id, function.payload
        settings, metadata = template.kind.settings, template.metadata or {}
        queue = function.queue if queue is None else queue
    else:
        _check_options({}, overlap)
        function_id = codec.name(function, "the function")
    queue = queue if queue is None else codec.name(queue, "queue")
    text, extras = codec.encode(payload, "the payload"), codec.encode(metadata, "metadata")

    def metadata_at(tick: datetime) -> dict[str, Any]:
        kind = producer.kind(function_id, queue, settings)
        given = codec.decode(extras) | {"schedule": name, "tick": tick}
        return codec.decode(producer.encoded_job(kind, text, given, None).metadata) or {}

    definition = Definition(name, timetable, function_id, queue, text, extras, settings, overlap)
    registry.add_schedule(
        Schedule(definition, lambda: producer.kind(function_id, queue, None).queue, metadata_at)
    )


def _check_options(options: Mapping[str, Any], overlap: bool) -> None:
    if options.get("run_at") is not None:
        raise InvalidInput("a schedule's call can't have run_at, since its ticks say when it runs")
    if type(overlap) is not bool:
        raise InvalidInput(f"overlap must be True or False, not {type(overlap).__name__}")
