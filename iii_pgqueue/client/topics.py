"""`iii.subscribe` and `iii.publish`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt.declarations import Subscriber
from iii_pgqueue.client.function import Registered
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt, receipt_for
from iii_pgqueue.db import topics
from iii_pgqueue.db.enqueue import Kind
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op


def subscribe(
    producer: Producer, topic: str, function: str | Registered, queue: str | None
) -> None:
    if isinstance(function, Registered):
        options = function._template.options.keys() - {"queue"}
        if options:
            raise InvalidInput(f"a subscriber takes no option but queue, and not {min(options)}")
        queue = function.queue if queue is None else queue
        function = function.id
    topic, function_id = codec.name(topic, "topic"), codec.name(function, "the function")
    queue = queue if queue is None else codec.name(queue, "queue")
    subscriber = Subscriber(
        topic, function_id, lambda: producer.kind(function_id, queue, None).queue
    )
    producer.router.registry.add_subscriber(subscriber)


def publish(
    producer: Producer,
    topic: str,
    payload: Any,
    connection: object,
    metadata: Mapping[str, Any] | None = None,
) -> Op[list[Receipt[Any]]]:
    """In a job, this is one read, which opens no transaction, and then buffered enqueues."""
    router = producer.router
    topic, text = codec.name(topic, "topic"), codec.encode(payload, "the payload")
    if not isinstance(metadata, Mapping | None):
        raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
    queues = yield from topics.subscribers(router.reader(connection), topic)
    # What this process declares counts before it is stored, or a message that is published before
    # the first worker starts, as in a test, would be lost.
    for function_id, declared in list(router.registry.topics.get(topic, {}).items()):
        if function_id not in queues:
            queues[function_id] = declared.queue()
    extras, parent = {**(metadata or {}), "topic": topic}, router.job_id()
    jobs = [
        producer.encoded_job(Kind(queue, function_id, None), text, extras, parent)
        for function_id, queue in sorted(queues.items())
        if queue is not None
    ]
    if not jobs:
        return []
    try:
        yield from producer.send_all(router.target(connection), iter(jobs))
    except InvalidInput as error:
        whose = (
            "" if error.index is None else f", subscriber {jobs[error.index].kind.function_id!r}"
        )
        raise type(error)(f"topic {topic!r}{whose}: {error.args[0]}") from None
    return [receipt_for(router, job.kind.function_id, job.id) for job in jobs]
