"""OpenTelemetry: a span for each enqueue, and for each attempt one that links back to it."""

from __future__ import annotations

from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.trace import Link, SpanKind, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from iii_pgqueue import Client, EnqueueRequest, Job, Snooze

# Not the global propagator, whose baggage would be stored with every job.
_carrier = TraceContextTextMapPropagator()


def instrument(client: Client, tracer_provider: TracerProvider | None = None) -> None:
    tracer = trace.get_tracer("iii_pgqueue", tracer_provider=tracer_provider)

    @client.on_enqueue
    def send(request: EnqueueRequest) -> None:
        attributes = _attributes("send", request.queue, request.function_id)
        with tracer.start_as_current_span(
            f"send {request.queue}", kind=SpanKind.PRODUCER, attributes=attributes
        ):
            _carrier.inject(request.metadata)

    @client.around_job
    def process(job: Job) -> Iterator[None]:
        text = {key: value for key, value in job.metadata.items() if isinstance(value, str)}
        sender = trace.get_current_span(_carrier.extract(text)).get_span_context()
        # A link, not a parent: a job may run days after the request, and many times.
        with tracer.start_as_current_span(
            f"process {job.queue}",
            kind=SpanKind.CONSUMER,
            links=[Link(sender)] if sender.is_valid else [],
            attributes=_attributes("process", job.queue, job.function_id),
        ) as span:
            span.set_attributes({"messaging.message.id": job.id, "iii.attempt": job.attempt})
            try:
                yield
            except Snooze:
                span.add_event("snoozed")


def _attributes(operation: str, queue: str, function_id: str) -> dict[str, str]:
    return {
        "messaging.system": "iii-pgqueue",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "iii.function_id": function_id,
    }
