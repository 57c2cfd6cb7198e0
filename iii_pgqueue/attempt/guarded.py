"""A handler's view of the job's connection. It can't end the transaction, or outlive it."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, NoReturn, Protocol, Self

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGconn

from iii_pgqueue import sync_async
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import Op, Sleep, StallsLoop, in_event_loop, run, run_async

OVERLAP = "a plain call can't overlap an `_async` one here; use its twin"


class Turn:
    """A lock that a job's threads and tasks share. A task that waits for it lets others run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held_by_task = False
        self.release = self._lock.release

    @property
    def held_by_task(self) -> bool:
        return self._held_by_task and self._lock.locked()

    def take(self) -> Op[None]:
        while not self._lock.acquire(blocking=not in_event_loop()):
            if self._held_by_task and (yield StallsLoop()):
                raise TransactionError(OVERLAP)  # its holder can't go on until we return
            yield Sleep(0.001)
        self._held_by_task = in_event_loop()

    def __enter__(self) -> None:
        if in_event_loop() or not self._lock.acquire(blocking=False):
            run(self.take())
        else:
            self._held_by_task = False

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Lender(Protocol):
    """The job's transaction, as far as its connections need to know."""

    owner: object
    misuse: TransactionError | None
    turn: Turn
    open_blocks: int

    @property
    def pgconn(self) -> PGconn: ...

    def note_use(self) -> None: ...
    def check(self) -> None: ...
    def before_statement(self, statement: object, parameters: object) -> Op[None] | None: ...
    def async_connection(self) -> psycopg.AsyncConnection[Any]: ...


@cache
def _watching(cursor: Any) -> Any:
    """A cursor class that shows each statement to the job's transaction first."""

    def execute(self: Any, query: Any, params: Any = None, **options: Any) -> Any:
        if first := self.connection.job.before_statement(query, params):
            run(first)
        return cursor.execute(self, query, params, **options)

    async def execute_async(self: Any, query: Any, params: Any = None, **options: Any) -> Any:
        if first := self.connection.job.before_statement(query, params):
            await run_async(first)
        return await cursor.execute(self, query, params, **options)

    method = execute_async if issubclass(cursor, psycopg.AsyncCursor) else execute
    return type(cursor.__name__, (cursor,), {"execute": method, "__module__": cursor.__module__})


class _Guard:
    job: Lender
    prepare_threshold: int | None
    own_adapters: AdaptersMap | None = None

    @classmethod
    def of(cls, transaction: Lender, adapters: AdaptersMap | None = None) -> Self:
        pgconn = transaction.pgconn
        handlers = pgconn.notice_handler, pgconn.notify_handler
        connection = cls(pgconn)  # type: ignore[call-arg]
        if transaction.owner is not None:  # its own connection object outlives this one
            pgconn.notice_handler, pgconn.notify_handler = handlers
        connection.job, connection.own_adapters = transaction, adapters
        connection.prepare_threshold = None
        return connection

    @property
    def adapters(self) -> AdaptersMap:
        self.own_adapters = self.own_adapters or AdaptersMap(psycopg.adapters)
        return self.own_adapters

    @property
    def cursor_factory(self) -> Any:
        return self._cursor_class

    @cursor_factory.setter
    def cursor_factory(self, cursor: Any) -> None:
        self._cursor_class = _watching(cursor)

    def _refuse(self, verb: str) -> NoReturn:
        # Remembered, so that the attempt fails even if the handler swallows this.
        self.job.misuse = TransactionError(
            f"a handler may not {verb} the job's connection: it commits with the job. "
            "For a part that may fail, use `with connection.transaction():`"
        )
        raise self.job.misuse

    @contextmanager
    def _in_block(self) -> Iterator[None]:
        self.job.open_blocks += 1
        try:
            yield
        finally:
            self.job.open_blocks -= 1

    def __del__(self, *_: object) -> None:
        """No warning: the pool owns the socket."""


class GuardedConnection(_Guard, psycopg.Connection[Any]):
    def __init__(self, pgconn: PGconn) -> None:
        super().__init__(pgconn)
        self.lock = Turn()  # type: ignore[assignment]

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        if in_event_loop() and (wait := sync_async.find_waiter()):
            return wait(self.job.async_connection().wait(*args, **kwargs))
        with self.job.turn:
            self.job.note_use()
            return super().wait(*args, **kwargs)

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        self.job.check()
        return super().execute(*args, **kwargs)

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[psycopg.Transaction]:
        with self._in_block(), super().transaction(*args, **kwargs) as block:
            yield block

    def commit(self) -> None:
        self._refuse("commit")

    def rollback(self) -> None:
        self._refuse("roll back")

    def close(self) -> None:
        self._refuse("close")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._refuse("use `with` on")


class GuardedAsyncConnection(_Guard, psycopg.AsyncConnection[Any]):
    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        await run_async(self.job.turn.take())
        try:
            self.job.note_use()
            return await super().wait(*args, **kwargs)
        finally:
            self.job.turn.release()

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        self.job.check()
        return await super().execute(*args, **kwargs)

    @asynccontextmanager
    async def transaction(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[psycopg.AsyncTransaction]:
        with self._in_block():
            async with super().transaction(*args, **kwargs) as block:
                yield block

    async def commit(self) -> None:
        self._refuse("commit")

    async def rollback(self) -> None:
        self._refuse("roll back")

    async def close(self) -> None:
        self._refuse("close")

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._refuse("use `async with` on")
