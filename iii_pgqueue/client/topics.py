"""`iii.subscribe` and `iii.publish`."""

from __future__ import annotations

from iii_pgqueue import codec
from iii_pgqueue.attempt.declarations import Subscriber
from iii_pgqueue.client.function import Registered
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.errors import InvalidInput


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
