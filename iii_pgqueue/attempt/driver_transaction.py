"""A job's transaction on a connection of the application's own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Literal

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from iii_pgqueue.attempt.transaction import OPEN, OVER, Statements, Transaction
from iii_pgqueue.db import session_settings
from iii_pgqueue.db.attempts import GUARD
from iii_pgqueue.db.call import Call, server_error, sqlstate_of
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.db.wire import Wire
from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.sync_async import Blocking, Op, run

_ASK_FOR_TIMEOUTS = f"select {session_settings.HAS_TIMEOUTS}"


class DriverTransaction(Transaction):
    """On a psycopg or psycopg2 connection that is lent to us with no transaction open."""

    _cursor_class: Any = None
    _wire: Wire | None = None

    def __init__(self, driver: Any = None, owner: object = None) -> None:
        super().__init__()
        self._driver = driver
        self.owner = owner

    @property
    def driver(self) -> Any:
        if self._driver is None:
            raise TransactionError(OVER)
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

    def _database(self) -> object:
        info = self.driver.info
        return info.host, info.port, info.dbname

    def status(self) -> int:
        if not self._psycopg2:
            return super().status()
        return (
            TransactionStatus.UNKNOWN if self.driver.closed else self.driver.info.transaction_status
        )

    def connection(self) -> psycopg.Connection[Any]:
        if not self._psycopg2:
            return super().connection()
        if self._cursor_class is None:
            # psycopg2 can't share a session between two objects, so the application's is watched.
            self._cursor_class = self.driver.cursor_factory or type(self.driver.cursor())
            self.driver.cursor_factory = _watching(self._cursor_class, self)
        return self.driver  # type: ignore[no-any-return]

    def _give_back(self) -> None:
        if self._cursor_class is not None:
            self.driver.cursor_factory = self._cursor_class
        self.broken, self._driver = bool(self.driver.closed), None

    def _call(self, call: Call) -> Op[str | None]:
        return Borrowed(self.driver).call(call)

    def _start(self) -> str:
        # psycopg2 sends a BEGIN of its own, and an engine's listener may have run a query.
        begun = (self._psycopg2 and not self.driver.autocommit) or self.status() in OPEN
        return "set transaction isolation level read committed" if begun else BEGIN

    def begin(self, first: Call, then: Statements = ()) -> Op[None]:
        statements: Statements = [self._start(), first, GUARD, *then, _ASK_FOR_TIMEOUTS]
        self._has_timeouts = (yield from self._send(statements, len(statements) - 1)) == "true"

    def roll_back_and_go_on(self) -> Op[None]:
        if self.status() in OPEN:
            yield from self._send(["rollback and chain"])
        else:  # after a COMMIT that failed, which psycopg2 has yet to be told of
            yield Blocking(self.driver.rollback)
            yield from self._send([self._start()])

    def _commit(self, last: Call) -> Op[object]:
        # The connection goes back to the application, which must not inherit the job's settings.
        yield from self._end(self._ours(last), "commit")
        yield from self._reset_settings()
        return None

    def _reset_settings(self) -> Op[None]:
        if old := session_settings.restore(self._old_settings, local=False):
            with suppress(DatabaseError):
                yield from self._end([self._start(), *old], "commit")

    def _close(self) -> Op[None]:
        if self._driver is None:
            return
        try:
            with suppress(DatabaseError):
                yield from self._undo()
        finally:
            self._give_back()

    def _undo(self) -> Op[None]:
        if self.status() in OPEN:
            yield from self._end([], "rollback")
            yield from self._reset_settings()

    def _send(self, statements: Statements, answer_at: int | None = None) -> Op[str | None]:
        rest = () if answer_at is None else statements[answer_at + 1 :]
        if not self._psycopg2:
            answer: str | None = yield Blocking(
                partial(self._on_wire, statements, answer_at if rest else None)
            )
        else:  # it keeps only the last statement's rows
            first = statements[: len(statements) - len(rest)]
            answer = yield Blocking(partial(self._on_psycopg2, first, None))
            if rest:
                yield Blocking(partial(self._on_psycopg2, rest, None))
        return answer

    def _on_wire(self, statements: Statements, answer_at: int | None) -> str | None:
        """One round trip on psycopg. A cursor would make a second, for a BEGIN of its own."""
        wire = self._wire = self._wire or Wire(self.pgconn, encoding=self.driver.info.encoding)
        with self.driver.lock:
            if answer_at is None:
                return run(wire.script(statements))
            return run(wire.batch(statements))[answer_at]

    def _end(self, statements: Statements, end: Literal["commit", "rollback"]) -> Op[None]:
        if self._psycopg2 and not self.driver.autocommit:
            # It tracks the transaction by itself, so it must be the one to end it.
            yield Blocking(partial(self._on_psycopg2, statements, getattr(self.driver, end)))
        else:
            yield from self._send([*statements, end])

    def _on_psycopg2(self, statements: Statements, then: Callable[[], object] | None) -> Any:
        """One round trip. Returns the last statement's first value."""
        driver, row = self.driver, None
        arguments = [a for each in statements if isinstance(each, Call) for a in each.arguments]
        percent = "%%" if arguments else "%"  # a setting's value may have one
        texts = [s.replace("%", percent) if isinstance(s, str) else s.sql() for s in statements]
        try:
            if texts:
                with closing(driver.cursor(cursor_factory=self._cursor_class)) as cursor:
                    cursor.execute("; ".join(texts), arguments or None)
                    row = cursor.fetchone() if cursor.description else None
            if then is not None:
                then()
        except driver.Error as error:
            raise server_error(sqlstate_of(error), str(error).partition("\n")[0]) from error
        return row and next(iter(row.values() if isinstance(row, dict) else row))


def _watching(cursor: Any, transaction: Transaction) -> type:
    def execute(self: Any, query: Any, vars: Any = None) -> Any:
        if first := transaction.before_statement(query, vars):
            run(first)
        return cursor.execute(self, query, vars)

    return type(cursor.__name__, (cursor,), {"execute": execute})
