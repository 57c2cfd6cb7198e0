"""iii's own surface: `trigger`, its actions and the built-in functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from iii_pgqueue import codec
from iii_pgqueue.attempt.handler import Handler
from iii_pgqueue.client import topics
from iii_pgqueue.client.internals import Internals
from iii_pgqueue.client.request_keys import check_keys
from iii_pgqueue.client.state import state_key
from iii_pgqueue.db import jobs, queues, receipts
from iii_pgqueue.db.enqueue import ONE_ATTEMPT, Kind
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Invoke, Op, run


class TriggerAction:
    """What `trigger` does with a call, other than to run it and wait."""

    @dataclass(frozen=True, slots=True)
    class Enqueue:
        """Make it a job on a queue, given by name or as `{"queue": name}`."""

        queue: str | Mapping[str, str]

    @dataclass(frozen=True, slots=True)
    class Void:
        """Make it a job on `default` with one attempt, and forget it."""


_KEYS = dict.fromkeys(("function_id", "payload", "action", "metadata"))


def trigger(client: Internals, request: Mapping[str, Any], connection: object) -> Op[Any]:
    if type(request) is not dict and not isinstance(request, Mapping):
        raise InvalidInput('trigger takes {"function_id": ..., "payload": ..., "action": ...}')
    if not request.keys() <= _KEYS.keys():
        check_keys(request, "the trigger request", _KEYS)
    function_id = codec.name(request.get("function_id"), "function_id")
    payload, metadata = request.get("payload"), request.get("metadata")
    action = _action(request.get("action"))
    if isinstance(action, TriggerAction.Enqueue):
        kind = client.producer.kind(function_id, _queue_of(action), None)
        receipt = yield from client.producer.one(kind, payload, connection, metadata)
        return {"messageReceiptId": receipt}
    if action is not None and function_id not in _BUILTINS:
        kind = Kind("default", function_id, ONE_ATTEMPT)
        yield from client.producer.one(kind, payload, connection, metadata)
        return None

    if metadata is not None:
        raise InvalidInput(
            "the trigger request has the key 'metadata', which only a job can hold: add an "
            "Enqueue action, or move it into the payload"
        )
    if function_id in _BUILTINS:
        result = yield from _call_builtin(client, function_id, connection, payload)
        return result if action is None else None
    handler = client.registry.handlers.get(function_id)
    if handler is None:
        raise InvalidInput(
            f"function {function_id!r} is not registered in this process. To run it on a worker, "
            "enqueue it and `wait` for its receipt"
        )
    # Through JSON both ways, as it would go through the engine.
    result = yield Invoke(handler.function, codec.decode(codec.encode(payload, "the payload")))
    return codec.decode(codec.encode(result, "the function's result"))


def _action(given: object) -> TriggerAction.Enqueue | TriggerAction.Void | None:
    if given is None or isinstance(given, TriggerAction.Enqueue | TriggerAction.Void):
        return given
    if isinstance(given, Mapping) and given.get("type") == "enqueue":
        check_keys(given, "the action", ("type", "queue"))
        return TriggerAction.Enqueue(codec.name(given.get("queue"), "queue"))
    if isinstance(given, Mapping) and given.get("type") == "void":
        check_keys(given, "the action", ("type",))
        return TriggerAction.Void()
    raise InvalidInput("action must be TriggerAction.Enqueue(queue=...) or TriggerAction.Void()")


def _queue_of(action: TriggerAction.Enqueue) -> str:
    if type(action.queue) is str or not isinstance(action.queue, Mapping):
        return codec.name(action.queue, "queue")
    check_keys(action.queue, "the action", ("queue",))
    return codec.name(action.queue.get("queue"), "queue")


def builtin_handlers(client: Internals) -> list[Handler]:
    """So that a built-in can be enqueued like any function."""

    def handle(function_id: str, payload: Any) -> Any:
        return run(_call_builtin(client, function_id, None, payload))

    return [Handler(function_id, partial(handle, function_id)) for function_id in _BUILTINS]


def _call_builtin(client: Internals, function_id: str, connection: object, payload: Any) -> Op[Any]:
    builtin, fields = _BUILTINS[function_id]
    try:
        arguments = [payload[field] for field in fields]
    except (KeyError, TypeError, IndexError):
        raise InvalidInput(f"{function_id} needs a payload with {', '.join(fields)}") from None
    return builtin(client, connection, *arguments)


def _get(client: Internals, connection: object, scope: Any, key: Any) -> Op[Any]:
    return client.state._get(scope, key, connection=connection)


def _set(client: Internals, connection: object, scope: Any, key: Any, value: Any) -> Op[Any]:
    text = codec.encode(value, "the value")
    old = yield from client.state._replace(state_key(scope, key), text, connection)
    return {"old_value": old, "new_value": codec.decode(text)}


def _delete(client: Internals, connection: object, scope: Any, key: Any) -> Op[Any]:
    return client.state._replace(state_key(scope, key), None, connection)


def _update(client: Internals, connection: object, scope: Any, key: Any, ops: Any) -> Op[Any]:
    return client.state._update(scope, key, ops, connection=connection)


def _list(client: Internals, connection: object, scope: Any) -> Op[Any]:
    return client.state._list(scope, connection=connection)


def _list_groups(client: Internals, connection: object) -> Op[Any]:
    return {"groups": (yield from client.state._scopes(connection=connection))}


def _redrive(client: Internals, connection: object, queue: Any) -> Op[Any]:
    name = codec.name(queue, "queue")
    count = yield from jobs.resolve_dead(client.router.target(connection), "redrive", queue=name)
    return {"queue": queue, "redriven": count}


def _resolve_one(
    action: Literal["redrive", "discard"],
    client: Internals,
    connection: object,
    queue: Any,
    id: Any,
) -> Op[Any]:
    target, name = client.router.target(connection), codec.name(queue, "queue")
    count = yield from jobs.resolve_dead(target, action, queue=name, ids=[receipts.parse(id)])
    return {"queue": queue, "message_id": id, "redriven": count}


def _status(client: Internals, connection: object, queue: Any) -> Op[Any]:
    return queues.status(client.router.reader(connection), queue)


def _publish(client: Internals, connection: object, topic: Any, data: Any) -> Op[None]:
    yield from topics.publish(client.producer, topic, data, connection)


_Builtin: TypeAlias = Callable[..., Op[Any]]
_BUILTINS: dict[str, tuple[_Builtin, tuple[str, ...]]] = {
    "state::get": (_get, ("scope", "key")),
    "state::set": (_set, ("scope", "key", "value")),
    "state::delete": (_delete, ("scope", "key")),
    "state::update": (_update, ("scope", "key", "ops")),
    "state::list": (_list, ("scope",)),
    "state::list_groups": (_list_groups, ()),
    "iii::durable::publish": (_publish, ("topic", "data")),
    "iii::queue::redrive": (_redrive, ("queue",)),
    "iii::queue::redrive_message": (partial(_resolve_one, "redrive"), ("queue", "message_id")),
    "iii::queue::discard_message": (partial(_resolve_one, "discard"), ("queue", "message_id")),
    "iii::queue::status": (_status, ("queue",)),
}
