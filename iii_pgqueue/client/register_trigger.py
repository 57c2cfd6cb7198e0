"""iii's `register_trigger`: `cron` is a schedule, and `durable:subscriber` a subscription."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.attempt.declarations import Condition
from iii_pgqueue.client import schedules, topics
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.request_keys import check_keys
from iii_pgqueue.errors import InvalidInput


def register_trigger(producer: Producer, request: Mapping[str, Any]) -> None:
    if not isinstance(request, Mapping) or not isinstance(request.get("config", {}), Mapping):
        raise InvalidInput('register_trigger takes {"type", "function_id", "config": {...}}')
    kind, config = request.get("type"), request.get("config", {})
    if kind not in ("cron", "durable:subscriber"):
        raise InvalidInput(
            f"there are no {kind!r} triggers here, only `cron` and `durable:subscriber`: call "
            "iii.enqueue from your own view, signal or handler, or iii.enqueue in SQL"
        )
    check_keys(request, "register_trigger", ("type", "function_id", "config"))
    required = "expression" if kind == "cron" else "topic"
    check_keys(config, f"a {kind} trigger's config", (required, "queue", "condition_function_id"))
    function_id = codec.name(request.get("function_id"), "function_id")
    given = codec.name(config.get(required), f"the {required}")
    if (condition := config.get("condition_function_id")) is not None:
        condition = codec.name(condition, "condition_function_id")

    if kind == "cron":
        timetable = schedules.checked_timetable(given, "UTC", iii_trigger=True)
        name = f"{function_id} {given}" + (f" if {condition}" if condition else "")
        schedules.declare(producer, name, timetable, function_id, queue=config.get("queue"))
        mark = "schedule", name
    else:
        topics.subscribe(producer, given, function_id, config.get("queue"))
        mark = "topic", given
    if condition is not None:
        producer.router.registry.add_condition(function_id, Condition(condition, *mark))
