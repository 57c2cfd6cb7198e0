"""The transaction that a job gets when buffering its effects won't do."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NoReturn, Protocol, Self

import psycopg
from psycopg.pq import TransactionStatus

from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.steps import Op, StallsLoop, in_event_loop
from iii_pgqueue.store.adapters import Borrowed
from iii_pgqueue.store.call import Call
from iii_pgqueue.store.link import BEGIN, Link
from iii_pgqueue.store.pool import Pool

# A held cursor is run by COMMIT, and this one raises: so only we, who close it first, can commit.
GUARD = "declare iii_guard cursor with hold for select iii._refuse_commit()"
UNGUARD = "close iii_guard"
NO_GUARD = "34000"
SWALLOWED = "the handler went on after an SQL error, which had aborted the job's transaction"
ENDED = "the handler ended the job's transaction, which commits only with the job"

_TIMEOUT = 30.0


class Transaction(Protocol):
    """A job's transaction, on a connection of ours or of a framework's."""

    @property
    def broken(self) -> bool:
        """Whether its connection was lost, which is not the job's fault."""

    def begin(self, first: Call) -> Op[None]:
        """Open it, at READ COMMITTED. May be tried again after `DatabaseUnavailable`."""

    def call(self, call: Call) -> Op[str | None]: ...

    def connection(self) -> psycopg.Connection[Any]: ...

    def async_connection(self) -> psycopg.AsyncConnection[Any]: ...

    def commit(self, last: Call) -> Op[None]: ...

    def close(self) -> Op[None]:
        """Roll back whatever is not committed, and give up the connection. Never raises."""


class PooledTransaction:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._link: Link | None = None
        self._plain: _Connection | None = None
        self._async: _AsyncConnection | None = None
        self.misuse: TransactionError | None = None
        self.broken = False

    @property
    def link(self) -> Link:
        if self._link is None:
            raise TransactionError("the job's transaction has ended")
        return self._link

    def begin(self, first: Call) -> Op[None]:
        self._link = link = yield from self._pool.acquire()
        yield from link.batch([BEGIN, first, GUARD])

    def call(self, call: Call) -> Op[str | None]:
        # Through psycopg's objects, whose locks make a handler's tasks or threads take turns.
        plain = not in_event_loop() or (yield StallsLoop())
        connection = self.connection() if plain else self.async_connection()
        return (yield from Borrowed(connection).call(call))

    def connection(self) -> psycopg.Connection[Any]:
        self._plain = self._plain or _Connection.of(self)
        return self._plain

    def async_connection(self) -> psycopg.AsyncConnection[Any]:
        self._async = self._async or _AsyncConnection.of(self)
        return self._async

    def commit(self, last: Call) -> Op[None]:
        if self.misuse:
            raise self.misuse
        status = self.link.pgconn.transaction_status
        if status == TransactionStatus.INERROR:
            raise TransactionError(SWALLOWED)
        if status == TransactionStatus.ACTIVE:
            raise TransactionError("the handler returned while a query of its own was running")
        try:
            yield from self.link.batch([UNGUARD, last, "commit"])
        except DatabaseError as error:
            if error.sqlstate == NO_GUARD:
                raise TransactionError(ENDED) from None
            raise

    def close(self) -> Op[None]:
        link, self._link = self._link, None
        if link is None:
            return
        self.broken = link.broken
        try:
            if link.pgconn.transaction_status in (
                TransactionStatus.INTRANS,
                TransactionStatus.INERROR,
            ):
                with suppress(DatabaseError):
                    yield from link.batch(["rollback"], _TIMEOUT)
        finally:
            self._pool.release(link)


class _Lent:
    """A handler's view of the job's connection. It can't end the transaction, or outlive it."""

    _job: PooledTransaction
    prepare_threshold: int | None

    @classmethod
    def of(cls, transaction: PooledTransaction) -> Self:
        connection = cls(transaction.link.pgconn)  # type: ignore[call-arg]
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


class _Connection(psycopg.Connection[Any], _Lent):
    def wait(self, *args: Any, **kwargs: Any) -> Any:
        _ = self._job.link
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


class _AsyncConnection(psycopg.AsyncConnection[Any], _Lent):
    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        _ = self._job.link
        return await super().wait(*args, **kwargs)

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
