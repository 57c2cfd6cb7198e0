"""Calls on a caller's connection, which we never commit, roll back or retry on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from iii_pgqueue.db.call import Call, own_error, sqlstate_of
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op


class Borrowed:
    """An executor for a connection or session of any supported library."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        # Not `type()`: a transparent proxy, such as werkzeug's, gives the class of what it wraps.
        self._adapter = _adapter_for(connection.__class__)

    def call(self, call: Call) -> Op[str | None]:
        try:
            answer: str | None = yield self._adapter(self.connection, call)
        except Exception as error:
            # Any other error stays the driver's own, which the caller's retry logic knows.
            ours = own_error(sqlstate_of(error), str(error).partition("\n")[0])
            if ours is None:
                raise
            raise ours from error
        return answer


def unwrap(connection: Any) -> tuple[object, Any]:
    """A framework's connection object, and the psycopg or psycopg2 connection beneath it."""
    return _adapter_for(connection.__class__).unwrap(connection)


class _Adapter:
    def __init__(self, connection: Any, call: Call) -> None:
        self.connection = connection
        self.call = call

    def run(self) -> Any:
        raise InvalidInput("an async connection needs the `_async` form of this call")

    async def run_async(self) -> Any:
        return self.run()

    @staticmethod
    def unwrap(connection: Any) -> tuple[object, Any]:
        raise InvalidInput("this needs a plain connection, not an async one")


class _Driver(_Adapter):
    @staticmethod
    def unwrap(connection: Any) -> tuple[object, Any]:
        # A proxy may stand for nothing in a job's context, but a cursor knows the real one.
        with closing(connection.cursor()) as cursor:
            return cursor.connection, cursor.connection


class _Psycopg(_Driver):
    def run(self) -> Any:
        # Not `connection.cursor()`, whose factory may want other placeholders.
        cursor = psycopg.RawCursor(self.connection, row_factory=tuple_row)
        cursor.execute(self.call.sql("${}").encode(), self.call.arguments, prepare=False)
        return cursor.fetchall()[0][0]


class _AsyncPsycopg(_Adapter):
    async def run_async(self) -> Any:
        cursor = psycopg.AsyncRawCursor(self.connection, row_factory=tuple_row)
        await cursor.execute(self.call.sql("${}").encode(), self.call.arguments, prepare=False)
        return (await cursor.fetchall())[0][0]


class _Psycopg2(_Driver):
    def run(self) -> Any:
        with self.connection.cursor() as cursor:
            cursor.execute(self.call.sql(), self.call.arguments)
            row = cursor.fetchone()
            return row[self.call.routine if isinstance(row, dict) else 0]


class _Django(_Psycopg2):
    async def run_async(self) -> Any:
        from asgiref.sync import sync_to_async

        return await sync_to_async(self.run)()

    @staticmethod
    def unwrap(connection: Any) -> tuple[object, Any]:
        connection.ensure_connection()
        return connection, connection.connection


class _SQLAlchemy(_Adapter):
    def run(self) -> Any:
        return _through_sqlalchemy(self.connection, self.call)

    @staticmethod
    def unwrap(connection: Any) -> tuple[object, Any]:
        owner = _connection_of(connection)
        if not owner.in_transaction():
            owner.begin()  # SQLAlchemy won't see what the driver runs, and would skip the commit
        return owner, owner.connection.driver_connection


class _AsyncSQLAlchemy(_Adapter):
    async def run_async(self) -> Any:
        source = self.connection if hasattr(self.connection, "run_sync") else self.connection()
        return await source.run_sync(_through_sqlalchemy, self.call)


def _connection_of(source: Any) -> Any:
    return source if hasattr(source, "exec_driver_sql") else source.connection()


def _through_sqlalchemy(source: Any, call: Call) -> Any:
    connection = _connection_of(source)
    statement = call.sql("${}" if connection.dialect.paramstyle == "numeric_dollar" else "%s")
    with _unprepared(connection.connection.driver_connection):
        return connection.exec_driver_sql(statement, call.arguments).scalar()


@contextmanager
def _unprepared(driver: Any) -> Iterator[None]:
    """Behind a pooler, psycopg's prepared statements can run another client's SQL."""
    threshold = getattr(driver, "prepare_threshold", None)
    if threshold is None:
        yield
        return
    driver.prepare_threshold = None
    try:
        yield
    finally:
        driver.prepare_threshold = threshold


# By name, so that no library is imported just to be recognised.
_ADAPTERS: dict[tuple[str, str], type[_Adapter]] = {
    ("psycopg", "Connection"): _Psycopg,
    ("psycopg", "AsyncConnection"): _AsyncPsycopg,
    ("psycopg2", "connection"): _Psycopg2,
    ("django", "BaseDatabaseWrapper"): _Django,
    ("django", "ConnectionProxy"): _Django,
    ("sqlalchemy", "Connection"): _SQLAlchemy,
    ("sqlalchemy", "Session"): _SQLAlchemy,
    ("sqlalchemy", "scoped_session"): _SQLAlchemy,
    ("sqlalchemy", "AsyncConnection"): _AsyncSQLAlchemy,
    ("sqlalchemy", "AsyncSession"): _AsyncSQLAlchemy,
    ("sqlalchemy", "async_scoped_session"): _AsyncSQLAlchemy,
}


@cache
def _adapter_for(kind: type) -> type[_Adapter]:
    for base in kind.__mro__:
        if adapter := _ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return adapter
    raise InvalidInput(
        "connection must be a connection of psycopg, psycopg2, SQLAlchemy or Django, or a "
        f"SQLAlchemy session, not {kind.__module__}.{kind.__name__}"
    )
