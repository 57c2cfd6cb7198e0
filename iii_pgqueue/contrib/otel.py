"""OpenTelemetry, by its messaging conventions: a span for each enqueue and for each attempt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from iii_pgqueue import Client, EnqueueRequest, Job, Snooze, codec
from iii_pgqueue.attempt.job import current_attempt
from iii_pgqueue.client.producer import Insert
from iii_pgqueue.db.enqueue import Kind, NewJob
from iii_pgqueue.sync_async import Op

# Not the global propagator, whose baggage would be stored with every job.
_carrier = TraceContextTextMapPropagator()
# The SDK's own handling of errors sets no `error.type`, and can't tell that one is a timeout.
_OUR_ERRORS: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}
_QUEUE, _FUNCTION, _ID = "messaging.destination.name", "iii.function_id", "messaging.message.id"


def instrument(client: Client, tracer_provider: TracerProvider | None = None) -> None:
    tracer = trace.get_tracer("iii_pgqueue", tracer_provider=tracer_provider)
    client.internals.producer.around_send = partial(_send, tracer)

    @client.on_enqueue
    def carry_context(request: EnqueueRequest) -> None:
        """For a job that is not sent by itself, such as a workflow's child."""
        _carrier.inject(request.metadata)

    @client.around_job
    def process(job: Job) -> Iterator[None]:
        yield from _process(tracer, job)

    def flush() -> None:
        provider = tracer_provider or trace.get_tracer_provider()
        if hasattr(provider, "force_flush"):  # the API's own provider has nothing to flush
            provider.force_flush()

    client.internals.registry.before_exit.append(flush)


def _send(tracer: Tracer, jobs: Iterator[NewJob], insert: Insert) -> Op[dict[str, str]]:
    kinds, last_id = Counter[Kind](), ""

    def with_context(span: Span) -> Iterator[NewJob]:
        nonlocal last_id
        for job in jobs:
            kinds[job.kind] += 1
            last_id, metadata = job.id, codec.decode(job.metadata or "{}")
            _carrier.inject(metadata, trace.set_span_in_context(span))
            yield job._replace(metadata=codec.encode(metadata, "metadata") if metadata else "")

    with tracer.start_as_current_span(
        "send", kind=SpanKind.PRODUCER, attributes=_operation("send"), **_OUR_ERRORS
    ) as span:
        try:
            answer = yield from insert(with_context(span))
        except Exception as error:
            _fail(span, error)
            raise
        finally:
            _describe(span, kinds)
        if kinds.total() == 1:
            # A duplicate has the id of the job that holds its dedupe key.
            span.set_attribute(_ID, answer.get(last_id, last_id))
        return answer


def _describe(span: Span, kinds: Counter[Kind]) -> None:
    """A batch is named for its queue and its function only if all its jobs share them."""
    if len(queues := {kind.queue for kind in kinds}) == 1:
        span.update_name(f"send {min(queues)}")
        span.set_attribute(_QUEUE, min(queues))
    if len(functions := {kind.function_id for kind in kinds}) == 1:
        span.set_attribute(_FUNCTION, min(functions))
    if kinds.total() != 1:
        span.set_attribute("messaging.batch.message_count", kinds.total())


def _process(tracer: Tracer, job: Job) -> Iterator[None]:
    text = {key: value for key, value in job.metadata.items() if isinstance(value, str)}
    sender = trace.get_current_span(_carrier.extract(text)).get_span_context()
    about = {_QUEUE: job.queue, _FUNCTION: job.function_id, _ID: str(job.id)}
    # A link, not a parent: a job may run days after the request, and many times.
    with tracer.start_as_current_span(
        f"process {job.queue}",
        kind=SpanKind.CONSUMER,
        links=[Link(sender)] if sender.is_valid else [],
        attributes={**_operation("process"), **about, "iii.attempt": job.attempt},
        **_OUR_ERRORS,
    ) as span:
        try:
            yield
        except BaseException as error:
            revoked = current_attempt().revoked
            if revoked is None and isinstance(error, Snooze):
                span.add_event("snoozed")
            elif revoked is None:
                _fail(span, error)
            elif revoked.outcome == "timed_out":
                span.set_attribute("error.type", "timeout")
                span.set_status(StatusCode.ERROR, "timed out")
            else:
                span.add_event("cancelled" if revoked.outcome == "cancelled" else "handed back")
            raise


def _fail(span: Span, error: BaseException) -> None:
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    span.set_attribute("error.type", name)
    span.record_exception(error)
    span.set_status(StatusCode.ERROR, f"{kind.__name__}: {error}")


def _operation(name: str) -> dict[str, str]:
    return {
        "messaging.system": "iii-pgqueue",
        "messaging.operation.name": name,
        "messaging.operation.type": name,
    }
