"""What `@iii.task` returns."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from iii_pgqueue.client.call import Call
from iii_pgqueue.client.function import Registered
from iii_pgqueue.client.producer import Producer
from iii_pgqueue.client.receipt import Receipt
from iii_pgqueue.client.typed.signature import Signature

P = ParamSpec("P")
Returned = TypeVar("Returned", covariant=True)
T = TypeVar("T")


class Task(Registered, Generic[P, Returned]):
    """A function with typed arguments. Calling it runs it here and now, like any function.

    The first overload of each method is for an `async def`, whose result is what it awaits to.
    """

    _function: Callable[P, Returned]

    def __init__(
        self, producer: Producer, id: str, function: Callable[P, Returned], signature: Signature
    ) -> None:
        super().__init__(producer, id, function)
        self._signature = signature

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        return self._function(*args, **kwargs)

    @overload
    def bind(
        self: Task[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T]: ...
    @overload
    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[Returned]: ...
    def bind(self, /, *args: Any, **kwargs: Any) -> Call[Any]:
        """The job, not yet enqueued."""
        return Call(self._template, self._signature.encode(args, kwargs))

    @overload
    def enqueue(
        self: Task[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Receipt[T]: ...
    @overload
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt[Returned]: ...
    def enqueue(self, /, *args: Any, **kwargs: Any) -> Receipt[Any]:
        """Add a job. Every argument is the task's own; options come from `using`."""
        return self.bind(*args, **kwargs).enqueue()

    @overload
    async def enqueue_async(
        self: Task[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Receipt[T]: ...
    @overload
    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt[Returned]: ...
    async def enqueue_async(self, /, *args: Any, **kwargs: Any) -> Receipt[Any]:
        return await self.bind(*args, **kwargs).enqueue_async()


class TaskDecorator(Protocol):
    def __call__(self, function: Callable[P, T], /) -> Task[P, T]: ...
