"""The transaction that a job gets when buffering its effects won't do.

A step with effects commits it, and the job goes on in a new one on the same connection.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn
from psycopg.sql import Composable

from iii_pgqueue import codec
from iii_pgqueue.attempt.guarded import GuardedAsyncConnection, GuardedConnection, Turn
from iii_pgqueue.db import attempts, session_settings
from iii_pgqueue.db.attempts import GUARD, NO_GUARD, UNGUARD
from iii_pgqueue.db.call import Call
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.db.session_settings import TIMEOUTS, Values, change
from iii_pgqueue.errors import DatabaseError, TransactionError
from iii_pgqueue.sync_async import Op, StallsLoop, in_event_loop

Statements = Sequence[Call | str]

SWALLOWED = "the handler went on after an SQL error, which had aborted the job's transaction"
ENDED = "the handler ended the job's transaction, which commits only with the job"
OVER = "the job's transaction has ended"
OPEN = (TransactionStatus.INTRANS, TransactionStatus.INERROR)

_LIFT_TIMEOUTS = [change(name, "0") for name in TIMEOUTS]
_CATALOG_SECONDS = 60.0
_catalog_names: dict[object, tuple[float, list[str]]] = {}


class Transaction(ABC):
    """A job's transaction, on a connection of ours or of a framework's."""

    broken = False
    """Whether its connection was lost, which is not the job's fault."""
    pool_capacity: int | None = None
    """The most connections that the application's pool gives, if it comes from one."""
    misuse: TransactionError | None = None
    owner: object = None
    """The framework's object for its connection, if it is not one of ours."""
    borrowers: ExitStack | None = None
    """The ORM sessions that use it. They are closed just before it commits or rolls back."""
    before_call: Callable[[], Op[None]] | None = None
    """Lets ORM sessions choose the savepoint that each call of ours falls in."""
    lent = False
    """Whether the handler may use it past its SQLAlchemy sessions, as through `job.connection`."""
    before_lending: Callable[[], Op[None]] | None = None
    on_use: Callable[[], None] | None = None
    on_check: Callable[[], None] | None = None
    on_close: Callable[[], object] | None = None
    open_blocks = 0
    sees_all_use = False
    """Whether the connection can be reached only through objects that call `note_use`."""
    _has_timeouts = False
    _restores_settings = True
    """Whether each setting's old value must be read before it is changed, to put it back."""
    _used = False
    """Whether it may have done something since its effects were last counted."""
    _counted = (0, 0)
    _probes = 0
    _plain: GuardedConnection | None = None
    _async: GuardedAsyncConnection | None = None

    def __init__(self) -> None:
        self.turn = Turn()
        """Held for each query, since its sync and async connections share one socket."""
        self._old_settings: dict[str, str | None] = {}
        """Each setting that the handler may have changed."""

    @property
    @abstractmethod
    def pgconn(self) -> PGconn:
        """Raises once the transaction has ended."""

    def connect(self) -> Op[None]:
        """Wait for a connection, if it needs one."""
        yield from ()

    @abstractmethod
    def begin(self, first: Call, then: Statements = ()) -> Op[None]:
        """Open it, at READ COMMITTED."""

    @abstractmethod
    def _send(self, statements: Statements, answer_at: int | None = None) -> Op[str | None]:
        """Run statements of ours together. Returns the answer of the one at `answer_at`."""

    @abstractmethod
    def _commit(self, last: Call) -> Op[object]: ...

    @abstractmethod
    def _close(self) -> Op[None]: ...

    @abstractmethod
    def _database(self) -> object:
        """What tells its database from others."""

    def status(self) -> int:
        return self.pgconn.transaction_status

    def connection(self) -> psycopg.Connection[Any]:
        self._plain = self._plain or GuardedConnection.of(self)
        return self._plain

    def async_connection(self) -> psycopg.AsyncConnection[Any]:
        self._async = self._async or GuardedAsyncConnection.of(self)
        return self._async

    def another_connection(self, adapters: AdaptersMap | None = None) -> psycopg.Connection[Any]:
        """The same session as `connection`, with an ORM's own adapters."""
        return GuardedConnection.of(self, adapters)

    def setting_time_zone(self, name: str | None) -> list[str]:
        """What to send with `begin`, for the job to have this time zone, if one is named."""
        old = (self.pgconn.parameter_status(b"TimeZone") or b"").decode()
        if not name or old == name:
            return []
        self._old_settings["timezone"] = old
        return [change("timezone", name, local=False)]

    def check(self) -> None:
        if self.on_check is not None:
            self.on_check()

    def note_use(self) -> None:
        """The handler is about to send something."""
        _ = self.status()  # which raises once the transaction has ended
        self._used = True
        if self.on_use is not None:
            self.on_use()

    def before_statement(self, statement: object, parameters: object) -> Op[None] | None:
        """Be shown a statement of the handler's. Returns what must be run first, if anything."""
        if isinstance(statement, Composable):
            statement = statement.as_string()
        elif isinstance(statement, bytes):
            statement = statement.decode(errors="replace")
        if not isinstance(statement, str):
            return None
        names = session_settings.names_in(statement, parameters)
        new = [name for name in names if name not in self._old_settings]
        return self._remember(new) if new else None

    def _remember(self, names: list[str]) -> Op[None]:
        if self._restores_settings and self.status() == TransactionStatus.INTRANS:
            values = yield from self._send([session_settings.read(names)], 0)
            self._old_settings.update(codec.decode(values))
        elif not self._restores_settings:
            self._old_settings.update(dict.fromkeys(names))

    def _names_in_catalog(self) -> Op[list[str]]:
        """The application's own functions can change settings that no statement of a job names."""
        read_at, names = _catalog_names.get(self._database(), (0.0, []))
        if not read_at or time.monotonic() > read_at + _CATALOG_SECONDS:
            found = yield from self._send([session_settings.NAMES_IN_CATALOG], 0)
            names = (found or "").split()
            _catalog_names[self._database()] = time.monotonic(), names
        return names

    def _own_role(self) -> list[str]:
        """The handler may have taken a role that can't see our schema."""
        if "role" not in self._old_settings:
            return []
        return session_settings.restore({"role": self._old_settings["role"]}, local=True)

    def _ours(self, call: Call) -> list[Call | str]:
        """A call that ends the transaction. It runs as our role, and for as long as it takes."""
        untimed = _LIFT_TIMEOUTS if self._has_timeouts else []
        return [UNGUARD, *self._own_role(), *untimed, call]

    def call(self, call: Call) -> Op[str | None]:
        if self.before_call is not None:
            yield from self.before_call()
        self.note_use()
        if not self._has_timeouts or self.status() != TransactionStatus.INTRANS:
            return (yield from self._call(call))
        # They are meant for the application's statements. Ours would abort the handler's work.
        usual = codec.decode(
            (yield from self._send([session_settings.read(TIMEOUTS), *_LIFT_TIMEOUTS], 0))
        )
        answer = yield from self._call(call)
        yield from self._send(session_settings.restore(usual, local=True))
        return answer

    def _call(self, call: Call) -> Op[str | None]:
        plain = not in_event_loop() or (yield StallsLoop())
        connection = self.connection() if plain else self.async_connection()
        return (yield from Borrowed(connection).call(call))

    def count_effects(self) -> Op[tuple[int, int]]:
        """How many of the handler's commands have written, and how many other locks it holds."""
        if self._used or not self.sees_all_use:
            self._require_usable()
            self._used = False
            before = ["savepoint iii_probe", *self._own_role()]
            after = ["rollback to iii_probe", "release iii_probe"]
            probe: Statements = [*before, attempts.transaction_effects_call(), *after]
            commands, locks = codec.decode((yield from self._send(probe, len(before))))
            self._probes += commands > 0
            self._counted = commands - self._probes, locks
        return self._counted

    def read_settings(self) -> Op[Values]:
        """What `resume` needs to carry the handler's SET LOCAL and its role past a commit."""
        if not (names := {*self._old_settings, *(yield from self._names_in_catalog())}):
            return {}
        values = codec.decode((yield from self._send([session_settings.read(names)], 0)))
        return {name: value for name, value in values.items() if value is not None}

    def savepoint(self) -> Op[object]:
        return self._send(["savepoint iii_step"])

    def roll_back_to_savepoint(self) -> Op[object]:
        self._used = True
        return self._send(["rollback to iii_step"])

    def commit_and_go_on(self, last: Call) -> Op[None]:
        """Chained, since a pooler would give the session away between two transactions."""
        yield from self._guarding(self._send([*self._ours(last), "commit and chain"]))

    def roll_back_and_go_on(self) -> Op[object]:
        # After a COMMIT that failed there is no transaction to chain to.
        return self._send(["rollback and chain" if self.status() in OPEN else BEGIN])

    def resume(self, first: Call, settings: Values) -> Op[None]:
        """Make the transaction that was chained the job's."""
        self._used, self._counted, self._probes = False, (0, 0), 0
        untimed = [change("statement_timeout", "0")] if self._has_timeouts else []
        timed = [change("statement_timeout", None)] if self._has_timeouts else []
        kept = session_settings.restore(settings, local=True)
        yield from self._send([*self._own_role(), *untimed, first, GUARD, *timed, *kept])

    def commit(self, last: Call) -> Op[None]:
        self._require_usable()
        if self.borrowers is not None:
            self.borrowers.close()
        yield from self._guarding(self._commit(last))

    def _require_usable(self) -> None:
        if self.misuse:
            raise self.misuse
        if self.status() == TransactionStatus.INERROR:
            raise TransactionError(SWALLOWED)

    def _guarding(self, commit: Op[object]) -> Op[None]:
        self._require_usable()
        if self.status() == TransactionStatus.ACTIVE:
            raise TransactionError("the handler returned while a query of its own was running")
        try:
            yield from commit
        except DatabaseError as error:
            if error.sqlstate == NO_GUARD:
                self.misuse = TransactionError(ENDED)
                raise self.misuse from None
            raise

    def close(self) -> Op[None]:
        """Roll back whatever is not committed, and give up the connection. Never raises."""
        try:
            if self.borrowers is not None:
                with suppress(Exception):
                    self.borrowers.__exit__(TransactionError, TransactionError(OVER), None)
            yield from self._close()
        finally:
            on_close, self.on_close, self.on_use, self.on_check = self.on_close, None, None, None
            # These refer back to it.
            self._plain = self._async = self.before_call = self.before_lending = None
            if on_close is not None:
                on_close()
