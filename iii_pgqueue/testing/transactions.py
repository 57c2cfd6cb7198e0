"""A job's transaction on a connection that the test gave to `drain`."""

from __future__ import annotations

from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from iii_pgqueue.attempt.driver_transaction import DriverTransaction
from iii_pgqueue.db import session_settings
from iii_pgqueue.db.call import Call
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op


class OnTestsConnection(DriverTransaction):
    """A job's transaction on the only connection that the test has."""

    def __init__(self, driver: Any, owner: object, deferred: list[Call]) -> None:
        """`deferred` are calls that would commit by themselves, had they a connection."""
        super().__init__(driver, owner)
        self._deferred = deferred

    def _ours(self, call: Call) -> list[Call | str]:
        *before, _ = super()._ours(call)
        return [*before, *self._deferred, call]

    def commit_and_go_on(self, last: Call) -> Op[None]:
        yield from super().commit_and_go_on(last)
        self._deferred.clear()


class InTestsTransaction(OnTestsConnection):
    """A job's transaction inside the test's own."""

    # A commit would check deferred constraints. The rollback leaves them deferred.
    _RELEASE = (
        "savepoint iii_check; set constraints all immediate; rollback to iii_check; release iii_job"
    )

    def _start(self) -> str:
        return "savepoint iii_job"

    def _commit(self, last: Call) -> Op[object]:
        old = session_settings.restore(self._old_settings, local=True)
        yield from self._send([*self._ours(last), self._RELEASE, *old])
        self._give_back()
        return None

    def commit_and_go_on(self, last: Call) -> Op[None]:
        old = session_settings.restore(self._old_settings, local=True)
        yield from self._guarding(
            self._send([*self._ours(last), self._RELEASE, *old, self._start()])
        )
        self._deferred.clear()

    def roll_back_and_go_on(self) -> Op[None]:
        yield from self._send(["rollback to iii_job"])

    def _undo(self) -> Op[None]:
        yield from self._send(["rollback to iii_job", "release iii_job"])


class _SameSession(psycopg.Connection[Any]):
    def __del__(self, *_: object) -> None:
        """No warning: the async connection owns the socket."""


async def plain_form_of(connection: Any) -> object:
    """An async connection's session as a plain connection, for `drain`'s thread to use."""
    if hasattr(connection, "session_factory") and hasattr(connection(), "run_sync"):
        connection = connection()
    if hasattr(connection, "sync_session"):
        await connection.flush()
        connection = await connection.connection()
    if hasattr(connection, "get_raw_connection"):
        if not connection.in_transaction():
            await connection.begin()  # SQLAlchemy won't see what we run, and would skip the commit
        connection = (await connection.get_raw_connection()).driver_connection
        if not isinstance(connection, psycopg.AsyncConnection):
            raise InvalidInput(
                "jobs can share a test's transaction only on psycopg: use a postgresql+psycopg:// "
                "engine, or commit and leave out `connection`"
            )
    if not isinstance(connection, psycopg.AsyncConnection):
        return connection
    pgconn = connection.pgconn
    handlers = pgconn.notice_handler, pgconn.notify_handler
    plain = _SameSession(pgconn)
    pgconn.notice_handler, pgconn.notify_handler = handlers
    if pgconn.transaction_status == TransactionStatus.IDLE:
        plain.autocommit = connection.autocommit
    return plain
