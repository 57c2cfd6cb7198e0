"""SQLAlchemy sessions inside a job's transaction."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, NullPool, Select, create_engine, event, exc
from sqlalchemy.orm import Session, SessionTransaction

from iii_pgqueue.attempt import Attempt, Transaction
from iii_pgqueue.attempt.job import current_attempt
from iii_pgqueue.attempt.registry import integration_of
from iii_pgqueue.attempt.transaction import ENDED, DriverTransaction
from iii_pgqueue.config.address import Address
from iii_pgqueue.contrib import conninfo
from iii_pgqueue.db.call import Call
from iii_pgqueue.errors import DatabaseUnavailable, TransactionError
from iii_pgqueue.sync_async import Blocking, Op, run

__all__ = ["session"]

_SAVEPOINT = re.compile(r"(RELEASE |ROLLBACK TO |)SAVEPOINT (\S+)$")
_WRITE = re.compile(r"\s*(insert|update|delete|merge)\b", re.IGNORECASE)
_FUNCTION_CALL = re.compile(r'[\w"]\(')

_job_driver: ContextVar[Any] = ContextVar("iii_lent_connection")
_bindings: WeakKeyDictionary[Transaction, _Binding] = WeakKeyDictionary()


def session() -> Session:
    """The running job's `Session`. What it holds when the handler returns commits with the job.

    Its `commit()` and `rollback()` end only a savepoint.
    """
    attempt = current_attempt()
    # Two sessions would end each other's savepoints, so a framework's own is shared.
    shared: Session | None = integration_of(attempt).session(attempt)
    if shared is not None:
        return shared
    binding = _binding(attempt)
    if binding.session is None:
        binding.session = JobSession(binding.connection)
        binding.admit(binding.session)
        # Flushed while the attempt still runs, so that the mappers' events may enqueue.
        attempt.enter(_flushing(binding.session))
    return binding.session


def job_connection(attempt: Attempt, session: Session) -> Connection | None:
    """The connection that puts a session in the job's transaction, unless that has ended."""
    binding = _bindings.get(attempt.transaction) if attempt.transaction else None
    if binding is None:
        if attempt.state != "running":
            return None
        binding = _binding(attempt)
    binding.admit(session)
    return binding.connection


def address_of(engine: Engine) -> Address:
    """The engine's database, reached through its `creator` and its connection events."""

    def open_connection(_: Mapping[str, Any]) -> Any:
        # From a copy of the pool, so that ours neither waits for the application's nor fills it.
        pooled = engine.pool.recreate().connect()
        driver = pooled.driver_connection
        pooled.detach()
        return driver

    return Address(conninfo(engine.dialect.create_connect_args(engine.url)[1]), open_connection)


def has_pending(session: Session) -> bool:
    """Whether a flush would write something."""
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


@dataclass(slots=True)
class _Level:
    savepoint: str | None = None
    session: Session | None = None
    """The session whose whole transaction this savepoint stands for."""
    wrote: bool = False
    may_have_written: bool = False


class Writes:
    """Follows a connection's statements, to know without asking whether it has written."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.levels = [_Level()]
        event.listen(connection, "after_cursor_execute", self._note)

    def stop(self) -> None:
        event.remove(self.connection, "after_cursor_execute", self._note)

    def exist(self) -> bool:
        if any(level.wrote for level in self.levels):
            return True
        if not any(level.may_have_written for level in self.levels):
            return False
        question = "select pg_catalog.pg_current_xact_id_if_assigned() is not null"
        wrote = bool(self.connection.exec_driver_sql(question).scalar())
        for level in self.levels:
            level.may_have_written = False
        self.levels[-1].wrote = wrote
        return wrote

    def _note(self, _: Any, __: Any, statement: str, ___: Any, context: Any, ____: bool) -> None:
        level = self.levels[-1]
        if savepoint := _SAVEPOINT.match(statement):
            if not savepoint[1]:
                self.levels.append(_Level(savepoint[2]))
            elif len(self.levels) > 1:
                self.levels.pop()
                if savepoint[1] == "RELEASE ":
                    self.levels[-1].wrote |= level.wrote
                    self.levels[-1].may_have_written |= level.may_have_written
        elif _WRITE.match(statement):
            level.wrote = True
        elif not level.may_have_written:
            # Text, a function and a WITH clause can each hide a write.
            built = getattr(getattr(context, "compiled", None), "statement", None)
            plain = isinstance(built, Select) and statement.startswith("SELECT")
            level.may_have_written = not plain or bool(_FUNCTION_CALL.search(statement))


class EngineTransaction(DriverTransaction):
    """On a connection from the application's pool, so that its engine's settings all apply."""

    owner: Connection | None

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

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


class _Binding:
    """SQLAlchemy's side of one job's transaction."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._borrowers = transaction.borrowers = transaction.borrowers or ExitStack()
        self._admitted: set[Session] = set()
        self.session: Session | None = None
        owner = transaction.owner
        self.connection = owner if isinstance(owner, Connection) else _wrap(transaction)
        self._writes = Writes(self.connection)
        self._borrowers.callback(self._leave)
        event.listen(self.connection, "rollback", self._on_rollback)
        transaction.around_call = self._placing_effects

    def admit(self, session: Session) -> None:
        if session not in self._admitted:
            self._admitted.add(session)
            session.join_transaction_mode = "create_savepoint"
            event.listen(session, "after_begin", self._on_begin)
            self._borrowers.enter_context(_committing(session))

    def _on_begin(self, session: Session, began: SessionTransaction, on: Connection) -> None:
        if on is self.connection and not began.nested:
            self._writes.levels[-1].session = session

    def _on_rollback(self, _: Connection) -> None:
        self._transaction.misuse = TransactionError(ENDED)

    @contextmanager
    def _placing_effects(self) -> Iterator[None]:
        """An enqueue or a state write shares the fate of the session's writes, if it has any."""
        for session in self._admitted:
            if session.in_nested_transaction() or has_pending(session):
                session.connection()  # which sends the savepoints that it has put off
        yield
        # Closing a session that has only read must not undo them.
        level = self._writes.levels[-1]
        if level.session is not None and not level.wrote and not has_pending(level.session):
            with self._transaction.connection().cursor() as cursor:
                cursor.execute(f"release {level.savepoint}; savepoint {level.savepoint}".encode())

    def _leave(self) -> None:
        del _bindings[self._transaction]
        self._writes.stop()
        event.remove(self.connection, "rollback", self._on_rollback)


class JobSession(Session):
    def __exit__(self, type_: Any, value: Any, traceback: Any) -> None:
        """In a job, `with session() as s:` keeps what it added, as the handler's end would."""
        if type_ is None and self._in_job():
            self.commit()
        super().__exit__(type_, value, traceback)

    def _in_job(self) -> bool:
        return True


def _binding(attempt: Attempt) -> _Binding:
    transaction = run(attempt.join())
    if transaction not in _bindings:
        _bindings[transaction] = _Binding(transaction)
    return _bindings[transaction]


@contextmanager
def _flushing(session: Session) -> Iterator[None]:
    yield
    session.flush()


@contextmanager
def _committing(session: Session) -> Iterator[None]:
    try:
        yield
        if session.in_transaction():
            session.commit()
    finally:
        session.close()


def _wrap(transaction: Transaction) -> Connection:
    """A SQLAlchemy connection over one that no engine made."""
    driver = transaction.connection()
    token = _job_driver.set(driver)
    try:
        connection = _engine("psycopg" if hasattr(driver, "pgconn") else "psycopg2").connect()
    finally:
        _job_driver.reset(token)
    connection.begin()
    return connection


@cache
def _engine(driver: str) -> Engine:
    engine = create_engine(
        f"postgresql+{driver}://",
        creator=_job_driver.get,
        poolclass=NullPool,
        pool_reset_on_return=None,
        use_native_hstore=False,
    )
    # An engine rolls back and closes the connections that it opens, but these are the job's.
    for action in ("do_rollback", "do_close", "do_terminate"):
        setattr(engine.dialect, action, lambda _: None)
    return engine
