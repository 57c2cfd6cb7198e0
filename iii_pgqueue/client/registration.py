"""Checks a function or a task and its options, and registers its handler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, TypedDict

from iii_pgqueue import codec
from iii_pgqueue.attempt.handler import Handler
from iii_pgqueue.attempt.origin import caller, dotted_path
from iii_pgqueue.client.function import Function, Registered
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.task import Task
from iii_pgqueue.client.typed.signature import Signature
from iii_pgqueue.client.typed.untyped import payload_check
from iii_pgqueue.db.enqueue import Duration
from iii_pgqueue.errors import InvalidInput, Reject

_MAX_ATTEMPTS = 2**31 - 1


class HandlerOptions(TypedDict, total=False):
    atomic: bool
    max_retries: int | None
    backoff: Duration | Callable[[int, Any], Duration] | None
    retry_on: type[BaseException] | Iterable[type[BaseException]] | None
    on_dead: Callable[..., Any] | str | None


class TaskOptions(HandlerOptions, total=False):
    queue: str
    timeout: Duration | EllipsisType | None


def add_function(
    producer: Producer, id: str, function: Callable[..., Any], fields: Mapping[str, Any]
) -> Function[Any, Any]:
    """`fields` are those of `Handler`."""
    function = _plain(function, id)
    check = payload_check(id, function, _local_names())

    def checked(payload: Any) -> Any:
        assert check is not None
        try:
            check(payload)
        except InvalidInput as error:
            raise Reject(str(error)) from None
        return function(payload)

    handler = Handler(id, checked if check else function, is_async=_is_async(function), **fields)
    producer.router.registry.add_handler(handler, function)
    return Function(producer, id, function, check)


def add_task(
    producer: Producer, id: str | None, function: Callable[..., Any], fields: Mapping[str, Any]
) -> Task[..., Any]:
    function = _plain(function, id)
    if id is None and getattr(function, "__name__", "<lambda>") == "<lambda>":
        raise InvalidInput('a task that is not a `def` needs an id, as in iii.task("emails::send")')
    id = codec.name(dotted_path(function) if id is None else id, "the task's id")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"task {id!r} has a `yield`, so a call would not run its body")
    signature = Signature(id, function, _local_names())
    handler = Handler(
        id,
        signature.run,
        is_async=_is_async(function),
        encode_result=signature.encode_result,
        rebuild_result=signature.rebuild_result,
        **fields,
    )
    producer.router.registry.add_handler(handler, function)
    return Task(producer, id, function, signature)


def handler_fields(producer: Producer, options: TaskOptions) -> dict[str, Any]:
    """The options, checked, as `Handler` takes them."""
    if unknown := sorted(options.keys() - TaskOptions.__optional_keys__):
        known = ", ".join(sorted(TaskOptions.__optional_keys__))
        raise TypeError(f"{unknown[0]!r} is not an option of a handler; they are {known}")
    fields: dict[str, Any] = dict(options)
    fields["queue"] = codec.name(options.get("queue", "default"), "queue")
    if (timeout := options.get("timeout")) not in (None, ...):
        fields["timeout"] = codec.seconds(timeout, "timeout")
        if fields["timeout"] == 0:
            raise InvalidInput("timeout must be above 0; None means no limit")
    if (attempts := options.get("max_retries")) is not None:
        if type(attempts) is not int or not 0 <= attempts <= _MAX_ATTEMPTS:
            raise InvalidInput(
                f"max_retries must be a whole number from 0 to {_MAX_ATTEMPTS:,}, "
                f"not {attempts!r:.80}"
            )
        fields["max_retries"] = max(attempts, 1)  # as for a queue, a job runs at least once
    if (backoff := options.get("backoff")) is not None:
        fields["backoff"] = _backoff(backoff)
    if (retry_on := options.get("retry_on")) is not None:
        fields["retry_on"] = _exception_classes(retry_on)
    if (on_dead := options.get("on_dead")) is not None:
        fields["on_dead"] = _on_dead(producer, on_dead)
    return fields


def _backoff(backoff: object) -> object:
    if not callable(backoff):
        return codec.seconds(backoff, "backoff")
    try:
        inspect.signature(backoff).bind(1, Exception())
    except TypeError:
        raise InvalidInput("a backoff function must take (attempt, error)") from None
    if _is_async(backoff):
        raise InvalidInput("a backoff function must be a `def`, not an `async def`")
    return backoff


def _exception_classes(given: object) -> tuple[type[BaseException], ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | type)
    classes: tuple[Any, ...] = tuple(given) if is_many else (given,)  # type: ignore[arg-type]
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise InvalidInput(f"retry_on takes exception classes, not {each!r:.80}")
    return classes


def _on_dead(producer: Producer, target: Callable[..., Any] | str) -> tuple[str, str]:
    if isinstance(target, str):
        known = producer.router.registry.handlers.get(target)
        return known.queue if known else "default", codec.name(target, "on_dead")
    if not isinstance(target, Registered):
        if not inspect.isfunction(target) or target.__name__ == "<lambda>":
            raise InvalidInput("on_dead must be a task, a function, the id of one, or a `def`")
        known = producer.router.registry.handlers.get(dotted_path(target))
        target = add_task(producer, None, target, {"queue": known.queue} if known else {})
    if others := sorted(target._template.options.keys() - {"queue"}):
        raise InvalidInput(f"on_dead takes no enqueue option but queue, and has {others[0]}")
    if isinstance(target, Task) and not target._signature.takes_record():
        raise InvalidInput(
            f"on_dead is called with the dead job's record, which can't satisfy task "
            f"{target.id!r}: give it one parameter, as in `def mark_unpaid(job: JobRecord)`"
        )
    return target.queue, target.id


def _plain(function: Callable[..., Any], id: str | None) -> Callable[..., Any]:
    if not callable(function):
        raise InvalidInput(f"the handler of {id!r} must be a function")
    return function._function if isinstance(function, Registered) else function


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _local_names() -> Mapping[str, Any]:
    """An annotation in text may name a class that is local to an application's factory."""
    frame = caller()
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
