"""A job's transaction on a connection of the application's own."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from iii_pgqueue.attempt.transaction import OPEN, OVER, Statements, Transaction
from iii_pgqueue.db import session_settings
from iii_pgqueue.db.attempts import GUARD
from iii_pgqueue.db.call import Call, server_error, sqlstate_of
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.sync_async import Blocking, Op, run


class DriverTransaction(Transaction):
    """On a psycopg or psycopg2 connection that is lent to us with no transaction open."""

    _cursor_class: Any = None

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

    def _status(self) -> int:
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
        # Unless it is in autocommit, the driver sends a BEGIN of its own.
        return BEGIN if self.driver.autocommit else "set transaction isolation level read committed"

    def begin(self, first: Call) -> Op[None]:
        statements: Statements = [
            self._start(),
            first,
            GUARD,
            f"select {session_settings.HAS_TIMEOUTS}",
        ]
        self._has_timeouts = (yield from self._send(statements, 3)) == "true"

    def roll_back_and_go_on(self) -> Op[None]:
        if self._status() in OPEN:
            yield from self._send(["rollback and chain"])
        else:  # after a COMMIT that failed, which psycopg2 has yet to be told of
            yield Blocking(self.driver.rollback)
            yield from self._send([self._start()])

    def _commit(self, last: Call) -> Op[object]:
        # The connection goes back to the application, which must not inherit the job's settings.
        yield Blocking(partial(self._execute, self._ours(last), None, "commit"))
        yield from self._reset_settings()
        return None

    def _reset_settings(self) -> Op[None]:
        if old := session_settings.restore(self._old_settings, local=False):
            with suppress(DatabaseError):
                yield Blocking(partial(self._execute, [self._start(), *old], None, "commit"))

    def _close(self) -> Op[None]:
        if self._driver is None:
            return
        try:
            with suppress(DatabaseError):
                yield from self._undo()
        finally:
            self._give_back()

    def _undo(self) -> Op[None]:
        if self._status() in OPEN:
            yield Blocking(partial(self._execute, [], None, "rollback"))
            yield from self._reset_settings()

    def _send(self, statements: Statements, answer_at: int | None = None) -> Op[str | None]:
        if answer_at is not None and statements[answer_at + 1 :] and self._psycopg2:
            # psycopg2 keeps only the last statement's rows.
            first = yield from self._send(statements[: answer_at + 1], answer_at)
            yield from self._send(statements[answer_at + 1 :])
            return first
        answer: str | None = yield Blocking(partial(self._execute, statements, answer_at, None))
        return answer

    def _execute(self, statements: Statements, answer_at: int | None, end: str | None) -> Any:
        """One round trip, which takes arguments that are bound on this side."""
        driver, answer = self.driver, None
        # psycopg2 tracks the transaction by itself, so it must be the one to end it.
        apart = end is not None and self._psycopg2 and not driver.autocommit
        arguments = [a for each in statements if isinstance(each, Call) for a in each.arguments]
        percent = "%%" if arguments else "%"  # a setting's value may have one
        texts = [s.replace("%", percent) if isinstance(s, str) else s.sql() for s in statements]
        texts += [end] if end and not apart else []
        try:
            if texts:
                opened = (
                    driver.cursor(cursor_factory=self._cursor_class)
                    if self._psycopg2
                    else psycopg.ClientCursor(driver)
                )
                with closing(opened) as cursor:
                    cursor.execute("; ".join(texts), arguments or None)
                    if answer_at is not None:
                        for _ in range(0 if self._psycopg2 else answer_at):
                            cursor.nextset()
                        row: Any = cursor.fetchone()
                        (answer,) = row.values() if isinstance(row, dict) else row
            if end and apart:
                getattr(driver, end)()
        except driver.Error as error:
            raise server_error(sqlstate_of(error), str(error).partition("\n")[0]) from error
        return answer


def _watching(cursor: Any, transaction: Transaction) -> type:
    def execute(self: Any, query: Any, vars: Any = None) -> Any:
        if first := transaction.before_statement(query, vars):
            run(first)
        return cursor.execute(self, query, vars)

    return type(cursor.__name__, (cursor,), {"execute": execute})
