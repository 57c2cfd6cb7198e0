"""An application's `@iii.lifespan`: what is opened before its first job, and closed after its last.

The code after the `yield` runs however the worker ended, as in a pytest fixture.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from iii_pgqueue.errors import InvalidInput

_FORM = "a lifespan must be a `def` or an `async def` that takes no arguments and yields once"


class Lifespan:
    def __init__(self, function: Callable[[], Any]) -> None:
        # The function may be under decorators, such as `asynccontextmanager`.
        inner = inspect.unwrap(function)
        self._function = function
        self.is_async = inspect.isasyncgenfunction(inner)
        if not self.is_async and not inspect.isgeneratorfunction(inner):
            raise InvalidInput(_FORM)
        try:
            inspect.signature(function, follow_wrapped=False).bind()
        except TypeError:
            raise InvalidInput(_FORM) from None

    def require_same_as(self, known: Callable[[], Any] | None) -> None:
        """The same definition may come again, as from an application factory."""
        if known is not None and _name(known) != _name(self._function):
            raise InvalidInput(
                f"this client already has a lifespan, {_name(known)}; open everything in that one"
            )

    @contextmanager
    def entered(self) -> Iterator[Any]:
        """Enter one that is a `def`. Gives what it yields."""
        manager = self._manager()
        with _must_yield():
            resources = manager.__enter__()
        try:
            yield resources
        finally:
            with _must_yield():
                manager.__exit__(None, None, None)

    @asynccontextmanager
    async def entered_async(self) -> AsyncIterator[Any]:
        """Enter one of either kind. One task must enter and leave it, as a `TaskGroup` needs."""
        if not self.is_async:
            with self.entered() as resources:
                yield resources
            return
        manager = self._manager()
        with _must_yield():
            resources = await manager.__aenter__()
        try:
            yield resources
        finally:
            with _must_yield():
                await manager.__aexit__(None, None, None)

    def _manager(self) -> Any:
        made = self._function()
        if inspect.isgenerator(made):
            return contextmanager(lambda: made)()
        if isinstance(made, AbstractAsyncContextManager) or not self.is_async:
            return made
        return asynccontextmanager(lambda: made)()


def _name(function: Callable[[], Any]) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', function)}"


@contextmanager
def _must_yield() -> Iterator[None]:
    """contextlib's own words for this mistake don't say which generator made it."""
    try:
        yield
    except RuntimeError as error:
        if str(error) in ("generator didn't yield", "generator didn't stop"):
            raise InvalidInput("the lifespan must yield exactly once") from None
        raise
