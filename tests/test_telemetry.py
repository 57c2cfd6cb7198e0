"""OpenTelemetry and Sentry, through their real SDKs with exporters in memory."""

import asyncio
import time

import pytest
import sentry_sdk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from iii_pgqueue import Snooze, UnknownQueue, current_job
from iii_pgqueue.contrib import otel, sentry


@pytest.fixture(params=["sync", "async"])
def bumpy(request, iii, db):
    """A function that snoozes, then fails, then completes."""
    db.declare(default={"backoff_ms": 0})
    errors = [ValueError("boom"), Snooze(0)]

    def handler(_):
        if errors:
            raise errors.pop()
        return current_job().attempt

    async def handler_async(payload):
        return handler(payload)

    return iii.register_function("f", handler if request.param == "sync" else handler_async)


@pytest.fixture
def tracing(iii):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.instrument(iii, provider)
    return exporter, provider


@pytest.fixture(params=["sync", "async"])
def slow(request, iii, db):
    """A function that always times out."""
    db.declare(default={"max_retries": 1})

    def handler(_):
        while not current_job().cancelled:
            time.sleep(0.01)

    async def handler_async(_):
        await asyncio.Event().wait()

    return iii.function("slow", timeout=0.2)(handler if request.param == "sync" else handler_async)


def test_each_attempts_span_links_to_the_enqueue(iii, bumpy, tracing):
    exporter, provider = tracing
    with provider.get_tracer("web").start_as_current_span("request") as request:
        receipt = bumpy.enqueue(None, metadata={"tracestate": 5})
    iii.run(burst=True)

    send, _, *attempts = exporter.get_finished_spans()
    assert (send.kind, send.parent) == (SpanKind.PRODUCER, request.get_span_context())
    assert [span.links[0].context.span_id for span in attempts] == [send.context.span_id] * 3
    assert [span.status.is_ok for span in attempts] == [True, False, True]
    assert {span.attributes["messaging.message.id"] for span in attempts} == {receipt}
    assert [span.attributes.get("error.type") for span in attempts] == [None, "ValueError", None]
    assert (send.name, send.attributes["messaging.message.id"]) == ("send default", receipt)
    assert iii.wait(receipt) == 2


def test_the_send_span_covers_the_enqueue_and_says_how_it_went(iii, db, tracing):
    exporter, _ = tracing
    first = iii.enqueue("f", 1, queue="default", dedupe_key="k")
    assert asyncio.run(iii.enqueue_async("f", 2, queue="default", dedupe_key="k")) == first
    batch = iii.enqueue_many("f", range(3), queue="default")
    with pytest.raises(UnknownQueue):
        iii.enqueue("f", 1, queue="missing")

    one, duplicate, many, failed = exporter.get_finished_spans()
    written = db.value("select enqueued_at from iii.job_status where id = %s", first)
    assert one.start_time < written.timestamp() * 1e9 < one.end_time
    assert [span.attributes["messaging.message.id"] for span in (one, duplicate)] == [first] * 2
    assert (many.name, many.attributes["messaging.batch.message_count"]) == ("send default", 3)
    for receipt in batch:
        assert f"{many.context.span_id:016x}" in iii.job(receipt).metadata["traceparent"]
    assert failed.attributes["error.type"] == "iii_pgqueue.errors.UnknownQueue"
    assert not failed.status.is_ok


def test_a_span_calls_a_timeout_one(iii, slow, tracing):
    slow.enqueue(None)
    iii.run(burst=True)
    span = tracing[0].get_finished_spans()[-1]
    assert (span.attributes["error.type"], span.status.is_ok) == ("timeout", False)


@pytest.fixture
def events(iii):
    events = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    client = sentry_sdk.Client(
        transport=InMemory(), default_integrations=False, integrations=[LoggingIntegration()]
    )
    sentry_sdk.get_global_scope().set_client(client)
    sentry.instrument(iii)
    yield events
    sentry_sdk.get_global_scope().set_client(None)


def test_sentry_gets_no_event_for_a_snooze_or_a_retry(iii, bumpy, events):
    receipt = bumpy.enqueue(None)
    iii.run(burst=True)
    assert (iii.wait(receipt), events) == (2, [])


def test_sentry_gets_one_event_when_a_job_dies_with_its_last_attempts_scope(iii, db, events):
    db.declare(default={"max_retries": 3, "backoff_ms": 0})

    @iii.function("f")
    def handler(_):
        sentry_sdk.add_breadcrumb(message=f"attempt {current_job().attempt}")
        sentry_sdk.set_tag("tenant", "acme")
        raise ValueError("boom")

    receipt = handler.enqueue(None)
    iii.run(burst=True)

    (event,) = events
    assert event["exception"]["values"][0]["value"] == "boom"
    assert event["contexts"]["job"] == {"id": receipt, "attempt": 3}
    assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == ["attempt 3"]
    assert event["tags"] == {
        "iii.queue": "default",
        "iii.function_id": "f",
        "iii.outcome": "failed",
        "tenant": "acme",
    }


def test_sentry_calls_a_timeout_one(iii, slow, events):
    slow.enqueue(None)
    iii.run(burst=True)
    (event,) = events
    (error,) = event["exception"]["values"]
    assert (error["type"], error["value"]) == ("TimeoutError", "slow timed out")
