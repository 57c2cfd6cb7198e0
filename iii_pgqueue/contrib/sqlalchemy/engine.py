"""Connections: ours from an application's engine, and SQLAlchemy's over a job's own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Engine, NullPool, QueuePool, create_engine, exc

from iii_pgqueue.attempt import Transaction
from iii_pgqueue.attempt.driver_transaction import DriverTransaction
from iii_pgqueue.config.address import Address
from iii_pgqueue.contrib import conninfo
from iii_pgqueue.contrib.sqlalchemy.watcher import allow_watchers
from iii_pgqueue.db.call import Call
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import Blocking, Op, run

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_OVER_A_JOBS: dict[str, Any] = {
    "poolclass": NullPool,
    "pool_reset_on_return": None,
    "use_native_hstore": False,
}
_job_driver: ContextVar[Any] = ContextVar("iii_job_driver")


def address_of(engine: Engine) -> Address:
    """The engine's database, reached through its `creator` and its connection events."""

    def open_connection(_: Mapping[str, Any]) -> Any:
        # From a copy of the pool, so that ours neither waits for the application's nor fills it.
        pooled = engine.pool.recreate().connect()
        driver = pooled.driver_connection
        pooled.detach()
        return driver

    address = Address(conninfo(engine.dialect.create_connect_args(engine.url)[1]), open_connection)
    address.sets_up_sessions = True  # as a `connect` listener does that sets a search path
    return address


class EngineTransaction(DriverTransaction):
    """On a connection from the application's pool, so that its engine's settings all apply."""

    owner: Connection | None

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        # SQLAlchemy has no public way to read `max_overflow`. Below 0, it means no limit.
        pool, overflow = engine.pool, getattr(engine.pool, "_max_overflow", -1)
        if isinstance(pool, QueuePool) and pool.size() and overflow >= 0:
            self.pool_capacity = pool.size() + overflow

    def connect(self) -> Op[None]:
        yield Blocking(self._connect)

    def _connect(self) -> None:
        try:
            self.owner = self._engine.connect()
            self._driver = self.owner.connection.driver_connection
            self.owner.begin()
        except (exc.TimeoutError, exc.OperationalError) as error:
            raise DatabaseUnavailable(
                f"the application's pool has no connection: {error}"
            ) from None

    def _commit(self, last: Call) -> Op[object]:
        yield from super()._commit(last)
        assert self.owner is not None
        with suppress(exc.SQLAlchemyError):
            self.owner.commit()  # nothing is left to send, but the engine's listeners should hear
        return None

    def _close(self) -> Op[None]:
        yield from super()._close()
        if self.owner is not None:
            with suppress(exc.SQLAlchemyError):
                if self.broken:
                    self.owner.invalidate()
                self.owner.close()


def wrap(transaction: Transaction) -> Connection:
    """A SQLAlchemy connection over one that no engine made."""
    driver = transaction.connection()
    token = _job_driver.set(driver)
    try:
        engine = _engine("psycopg" if hasattr(driver, "pgconn") else "psycopg2")
        # Not on a loop: an engine's first queries hold a thread lock, for which the next task
        # would wait with the loop stopped.
        connection: Connection = run(_connect(engine))
    finally:
        _job_driver.reset(token)
    connection.begin()
    return connection


def _connect(engine: Engine) -> Op[Any]:
    return (yield Blocking(engine.connect))


async def wrap_async(transaction: Transaction) -> Connection:
    """The same for an `AsyncSession`, whose own `Session` runs on it."""
    token = _job_driver.set(transaction.async_connection())
    try:
        connection = await _async_engine().connect()
    finally:
        _job_driver.reset(token)
    await connection.begin()
    assert connection.sync_connection is not None
    return connection.sync_connection


@cache
def _engine(driver: str) -> Engine:
    engine = create_engine(f"postgresql+{driver}://", creator=_job_driver.get, **_OVER_A_JOBS)
    _leave_connections_open(engine)
    allow_watchers(engine)
    return engine


@cache
def _async_engine() -> AsyncEngine:
    from sqlalchemy.ext.asyncio import create_async_engine

    async def driver() -> Any:
        return _job_driver.get()

    engine = create_async_engine("postgresql+psycopg://", async_creator=driver, **_OVER_A_JOBS)
    _leave_connections_open(engine.sync_engine)
    allow_watchers(engine.sync_engine)
    return engine


def _leave_connections_open(engine: Engine) -> None:
    """An engine rolls back and closes the connections that it opens, but these are the job's."""
    for action in ("do_rollback", "do_close", "do_terminate"):
        setattr(engine.dialect, action, lambda _: None)
