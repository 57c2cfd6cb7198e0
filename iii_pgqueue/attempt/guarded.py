"""A handler's view of the job's connection. It can't end the transaction, or outlive it."""

from __future__ import annotations

import asyncio
import threading
from typing import Any, NoReturn, Protocol, Self

import psycopg
from psycopg.pq.abc import PGconn

from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import in_event_loop

OVERLAP = "a plain call can't overlap an `_async` one; use its twin"


class Lender(Protocol):
    """The job's transaction, as far as its connections need to know."""

    owner: object
    misuse: TransactionError | None
    turn: threading.Lock
    awaiting: bool

    @property
    def pgconn(self) -> PGconn: ...


class _Guard:
    _job: Lender
    prepare_threshold: int | None

    @classmethod
    def of(cls, transaction: Lender) -> Self:
        pgconn = transaction.pgconn
        handlers = pgconn.notice_handler, pgconn.notify_handler
        connection = cls(pgconn)  # type: ignore[call-arg]
        if transaction.owner is not None:  # its own connection object outlives this one
            pgconn.notice_handler, pgconn.notify_handler = handlers
        connection._job = transaction
        connection.prepare_threshold = None
        return connection

    def _refuse(self, verb: str) -> NoReturn:
        # Remembered, so that the attempt fails even if the handler swallows this.
        self._job.misuse = TransactionError(
            f"a handler may not {verb} the job's connection: it commits with the job. "
            "For a part that may fail, use `with connection.transaction():`"
        )
        raise self._job.misuse


class GuardedConnection(psycopg.Connection[Any], _Guard):
    def wait(self, *args: Any, **kwargs: Any) -> Any:
        if self._job.awaiting and in_event_loop():
            raise TransactionError(OVERLAP)
        with self._job.turn:
            _ = self._job.pgconn
            return super().wait(*args, **kwargs)

    def commit(self) -> None:
        self._refuse("commit")

    def rollback(self) -> None:
        self._refuse("roll back")

    def close(self) -> None:
        self._refuse("close")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._refuse("use `with` on")

    def __del__(self, *_: object) -> None:
        """No warning: the pool owns the socket."""


class GuardedAsyncConnection(psycopg.AsyncConnection[Any], _Guard):
    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        while not self._job.turn.acquire(blocking=False):
            await asyncio.sleep(0.001)
        self._job.awaiting = True
        try:
            _ = self._job.pgconn
            return await super().wait(*args, **kwargs)
        finally:
            self._job.awaiting = False
            self._job.turn.release()

    async def commit(self) -> None:
        self._refuse("commit")

    async def rollback(self) -> None:
        self._refuse("roll back")

    async def close(self) -> None:
        self._refuse("close")

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._refuse("use `async with` on")

    def __del__(self, *_: object) -> None:
        """No warning: the pool owns the socket."""
