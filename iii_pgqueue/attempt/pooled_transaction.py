"""A job's transaction on one of the worker's own connections."""

from __future__ import annotations

from contextlib import suppress

from psycopg.pq.abc import PGconn

from iii_pgqueue.attempt.transaction import OPEN, OVER, Statements, Transaction
from iii_pgqueue.db import session_settings
from iii_pgqueue.db.attempts import GUARD
from iii_pgqueue.db.call import Call
from iii_pgqueue.db.connection import BEGIN, OWN_ROLE, Connection
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.sync_async import Op

_ROLLBACK_TIMEOUT = 30.0


class PooledTransaction(Transaction):
    sees_all_use = True
    _connection: Connection | None = None
    _interrupted = False

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    @property
    def _own(self) -> Connection:
        if self._connection is None:
            raise TransactionError(OVER)
        return self._connection

    @property
    def pgconn(self) -> PGconn:
        return self._own.pgconn

    def _database(self) -> object:
        return self._pool.url

    def connect(self) -> Op[None]:
        self._connection = connection = yield from self._pool.acquire()
        self._restores_settings = connection.has_settings
        self._has_timeouts = connection.has_timeouts

    def begin(self, first: Call, then: Statements = ()) -> Op[None]:
        yield from self._own.script([BEGIN, first, GUARD, *then])
        if self._restores_settings:
            names = yield from self._names_in_catalog()
            if new := [name for name in names if name not in self._old_settings]:
                yield from self._remember(new)

    def _send(self, statements: Statements, answer_at: int | None = None) -> Op[str | None]:
        yield from self.turn.take()
        try:
            if answer_at is None:
                return (yield from self._own.script(statements))
            return (yield from self._own.batch(statements))[answer_at]
        except BaseException as error:
            # A task that is cancelled in mid-call closes the connection, by its own doing.
            self._interrupted = not isinstance(error, Exception)
            raise
        finally:
            self.turn.release()

    def _own_role(self) -> list[str]:
        connection = self._own
        return (
            super()._own_role() if connection.pooled and not connection.takes_role else [OWN_ROLE]
        )

    def _reset_settings(self) -> list[str]:
        """The next job on this connection must not inherit a setting, such as a tenant's."""
        if not self._restores_settings:
            return ["reset all"]
        old = dict(self._old_settings)
        if self._own.takes_role:  # then it is each transaction's, and never the session's
            old.pop("role", None)
        return session_settings.restore(old, local=False)

    def _commit(self, last: Call) -> Op[object]:
        statements = [*self._ours(last), "commit", *self._reset_settings()]
        return self._own.script(statements)

    def _close(self) -> Op[None]:
        connection = self._connection
        if connection is None:
            return
        # A step's commit may have made a setting last, which a rollback won't undo.
        undo = (
            ["rollback", *self._own_role(), *self._reset_settings()]
            if self.status() in OPEN
            else []
        )
        self._connection = None
        try:
            if undo:
                with suppress(DatabaseError):
                    yield from connection.batch(undo, _ROLLBACK_TIMEOUT)
        finally:
            # The rollback may be the first to find out.
            self.broken = connection.broken and not self._interrupted
            self._pool.release(connection)
