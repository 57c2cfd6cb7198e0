"""The transaction that a job gets when buffering its effects won't do."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from iii_pgqueue.attempt.guarded import GuardedAsyncConnection, GuardedConnection
from iii_pgqueue.db.attempts import GUARD, NO_GUARD, UNGUARD
from iii_pgqueue.db.call import Call, server_error, sqlstate_of
from iii_pgqueue.db.connection import BEGIN, Connection
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.sync_async import Blocking, Op, StallsLoop, in_event_loop

SWALLOWED = "the handler went on after an SQL error, which had aborted the job's transaction"
ENDED = "the handler ended the job's transaction, which commits only with the job"

_OWN_ROLE = "reset role"  # a handler may have taken one that can't see our schema
_OVER = "the job's transaction has ended"
_OPEN = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
_TIMEOUT = 30.0
# The job's own timeout ends with its handler. This is long, for deferred constraints.
_COMMIT_TIMEOUT = 600.0


class Transaction(ABC):
    """A job's transaction, on a connection of ours or of a framework's."""

    broken = False
    """Whether its connection was lost, which is not the job's fault."""
    stalls_loop = False
    """Whether a plain call in an `async def` has used it."""
    misuse: TransactionError | None = None
    owner: object = None
    """The framework's object for its connection, if it is not one of ours."""
    borrowers: ExitStack | None = None
    """The ORM sessions that use it. They are closed just before it commits or rolls back."""
    before_call: Callable[[], Op[None]] | None = None
    """Lets ORM sessions choose the savepoint that each call of ours falls in."""
    _plain: GuardedConnection | None = None
    _async: GuardedAsyncConnection | None = None

    def __init__(self) -> None:
        self.turn = threading.Lock()
        """Held for each query, since its sync and async connections share one socket."""
        self.awaiting = False

    @property
    @abstractmethod
    def pgconn(self) -> PGconn:
        """Raises once the transaction has ended."""

    def connect(self) -> Op[None]:
        """Wait for a connection, if it needs one."""
        yield from ()

    @abstractmethod
    def begin(self, first: Call) -> Op[None]:
        """Open it, at READ COMMITTED."""

    @abstractmethod
    def _commit(self, last: Call) -> Op[object]: ...

    @abstractmethod
    def _close(self) -> Op[None]: ...

    def _status(self) -> int:
        return self.pgconn.transaction_status

    def call(self, call: Call) -> Op[str | None]:
        if self.before_call is not None:
            yield from self.before_call()
        return (yield from self._call(call))

    def _call(self, call: Call) -> Op[str | None]:
        plain = not in_event_loop() or (yield StallsLoop())
        connection = self.connection() if plain else self.async_connection()
        return (yield from Borrowed(connection).call(call))

    def connection(self) -> psycopg.Connection[Any]:
        self._plain = self._plain or GuardedConnection.of(self)
        return self._plain

    def async_connection(self) -> psycopg.AsyncConnection[Any]:
        self._async = self._async or GuardedAsyncConnection.of(self)
        return self._async

    def another_connection(self) -> psycopg.Connection[Any]:
        """The same session as `connection`, for an ORM to set its own adapters on."""
        return GuardedConnection.of(self)

    def commit(self, last: Call) -> Op[None]:
        if self.misuse:
            raise self.misuse
        if self._status() == TransactionStatus.INERROR:
            raise TransactionError(SWALLOWED)
        if self._status() == TransactionStatus.ACTIVE:
            raise TransactionError("the handler returned while a query of its own was running")
        if self.borrowers is not None:
            self.borrowers.close()
        try:
            yield from self._commit(last)
        except DatabaseError as error:
            if error.sqlstate == NO_GUARD:
                raise TransactionError(ENDED) from None
            raise

    def close(self) -> Op[None]:
        """Roll back whatever is not committed, and give up the connection. Never raises."""
        if self.borrowers is not None:
            with suppress(Exception):
                self.borrowers.__exit__(TransactionError, TransactionError(_OVER), None)
        yield from self._close()


class PooledTransaction(Transaction):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self._connection: Connection | None = None

    @property
    def _own(self) -> Connection:
        if self._connection is None:
            raise TransactionError(_OVER)
        return self._connection

    @property
    def pgconn(self) -> PGconn:
        return self._own.pgconn

    def connect(self) -> Op[None]:
        self._connection = yield from self._pool.acquire()

    def begin(self, first: Call) -> Op[None]:
        yield from self._own.batch([BEGIN, first, GUARD])

    def _commit(self, last: Call) -> Op[object]:
        # The next job on this connection must not inherit a setting, such as a tenant's.
        return self._own.batch([UNGUARD, _OWN_ROLE, last, "commit", "reset all"], _COMMIT_TIMEOUT)

    def _close(self) -> Op[None]:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        try:
            if connection.pgconn.transaction_status in _OPEN:
                with suppress(DatabaseError):
                    yield from connection.batch(["rollback"], _TIMEOUT)
        finally:
            self.broken = connection.broken  # the rollback may be the first to find out
            self._pool.release(connection)


class DriverTransaction(Transaction):
    """On a psycopg or psycopg2 connection that is lent to us with no transaction open."""

    def __init__(self, driver: Any = None, owner: object = None) -> None:
        super().__init__()
        self._driver = driver
        self.owner = owner

    @property
    def driver(self) -> Any:
        if self._driver is None:
            raise TransactionError(_OVER)
        return self._driver

    @property
    def _psycopg2(self) -> bool:
        return not hasattr(self.driver, "pgconn")

    @property
    def pgconn(self) -> PGconn:
        if self._psycopg2:
            raise TransactionError("the job's connection is psycopg2's, which has no async form")
        pgconn: PGconn = self.driver.pgconn
        return pgconn

    def _status(self) -> int:
        return (
            TransactionStatus.UNKNOWN if self.driver.closed else self.driver.info.transaction_status
        )

    def connection(self) -> psycopg.Connection[Any]:
        return self.driver if self._psycopg2 else super().connection()

    def _call(self, call: Call) -> Op[str | None]:
        return Borrowed(self.driver).call(call)

    def begin(self, first: Call) -> Op[None]:
        # Unless it is in autocommit, the driver sends a BEGIN of its own.
        start = (
            BEGIN if self.driver.autocommit else "set transaction isolation level read committed"
        )
        yield self._batch([start, first, GUARD])

    def _commit(self, last: Call) -> Op[object]:
        yield self._batch([UNGUARD, last], "commit")
        return None

    def _close(self) -> Op[None]:
        if self._driver is None:
            return
        try:
            with suppress(DatabaseError):
                yield from self._undo()
        finally:
            self.broken, self._driver = bool(self._driver.closed), None

    def _undo(self) -> Op[None]:
        if self._status() in _OPEN:
            yield self._batch([], "rollback")

    def _batch(self, statements: Sequence[Call | str], end: str | None = None) -> Blocking:
        return Blocking(partial(self._execute, statements, end))

    def _execute(self, statements: Sequence[Call | str], end: str | None) -> None:
        """One round trip, which takes arguments that are bound on this side."""
        driver = self.driver
        # psycopg2 tracks the transaction by itself, so it must be the one to end it.
        apart = end is not None and self._psycopg2 and not driver.autocommit
        texts = [each if isinstance(each, str) else each.sql() for each in statements]
        texts += [end] if end and not apart else []
        arguments = [a for each in statements if isinstance(each, Call) for a in each.arguments]
        try:
            if texts:
                opened = driver.cursor() if self._psycopg2 else psycopg.ClientCursor(driver)
                with closing(opened) as cursor:
                    cursor.execute("; ".join(texts), arguments)
            if end and apart:
                getattr(driver, end)()
        except driver.Error as error:
            raise server_error(sqlstate_of(error), str(error).partition("\n")[0]) from error
