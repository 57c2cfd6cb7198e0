"""What `@iii.function` returns, and what it shares with a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import update_wrapper
from typing import Any, Generic, Self, TypeVar, Unpack

from iii_pgqueue import codec
from iii_pgqueue.client.call import BatchOptions, Call, EnqueueOptions, Template
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt
from iii_pgqueue.sync_async import Op, twins

Payload = TypeVar("Payload")
Result = TypeVar("Result")


class Registered:
    """A function that a client has registered, with any options from `using`."""

    __qualname__: str
    _original: Self | None = None

    def __init__(self, producer: Producer, id: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function = function
        self._template = Template(producer, id, {})
        self.id = id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name in its module, as for any function."""
        if self._original is None:
            return getattr(self, "__qualname__", self.id)
        return _using, (self._original, dict(self._template.options))

    @property
    def queue(self) -> str:
        return self._template.kind.queue

    def using(self, **options: Unpack[EnqueueOptions]) -> Self:
        """A copy that enqueues with these options, on top of any that this one has."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._original = self._original or self
        copy._template = Template(self._template.producer, self.id, self._with(options))
        return copy

    def _with(self, options: BatchOptions) -> dict[str, Any]:
        return {**self._template.options, **options}


def _using(original: Registered, options: EnqueueOptions) -> Registered:
    return original.using(**options)


class Function(Registered, Generic[Payload, Result]):
    """A handler of one JSON payload. Calling it runs it here and now, like any function."""

    _function: Callable[[Payload], Result]

    def __init__(
        self,
        producer: Producer,
        id: str,
        function: Callable[[Payload], Result],
        check: Callable[[Any], None] | None,
    ) -> None:
        super().__init__(producer, id, function)
        self._check = check

    def _checked(self, payload: Payload) -> Payload:
        if self._check is not None:
            self._check(payload)
        return payload

    def __call__(self, payload: Payload) -> Result:
        return self._function(payload)

    def bind(self, payload: Payload) -> Call[Any]:
        """The job, not yet enqueued. Its result will be plain JSON, whatever the annotation."""
        return Call(self._template, codec.encode(self._checked(payload), "the payload"))

    def _enqueue(self, payload: Payload, **options: Unpack[EnqueueOptions]) -> Op[Receipt[Any]]:
        """See `Client.enqueue`."""
        self._checked(payload)
        return self._template.producer.enqueue(self.id, payload, **self._with(options))

    enqueue, enqueue_async = twins(_enqueue)

    def _enqueue_many(
        self, payloads: Iterable[Payload], **options: Unpack[BatchOptions]
    ) -> Op[list[Receipt[Any]]]:
        """See `Client.enqueue_many`."""
        if self._check is not None and isinstance(payloads, list | tuple | Iterator):
            payloads = map(self._checked, payloads)
        return self._template.producer.enqueue_many(self.id, payloads, **self._with(options))

    enqueue_many, enqueue_many_async = twins(_enqueue_many)
