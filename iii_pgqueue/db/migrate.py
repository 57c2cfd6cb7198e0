"""Brings a database's schema and queues up to date, in one transaction."""

from __future__ import annotations

import json
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.sql import quote

from iii_pgqueue.config import Config, redact
from iii_pgqueue.db import install, login, schema
from iii_pgqueue.db.call import LOCK_FAILURES, os_user
from iii_pgqueue.db.queues import QueueChange
from iii_pgqueue.errors import (
    ConfigError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidInput,
    NewerSchema,
)

if TYPE_CHECKING:
    from sqlalchemy import Connection

# Well under the server's `deadlock_timeout`, so that we give way before a worker is aborted.
_LOCK_TIMEOUT = "100ms"
WAIT_SECONDS = 60.0
"""How long it waits for running jobs and open transactions, unless told otherwise."""
_REFUSED_CHANGE = "II001"


@dataclass(frozen=True, slots=True)
class Report:
    """What `migrate` did, or what `check` found still to do."""

    revisions: tuple[str, ...] = ()
    definitions: bool = False
    """Whether the functions and views differed."""
    queues: tuple[QueueChange, ...] = ()

    @property
    def changed(self) -> bool:
        return bool(self.revisions or self.definitions or self.queues)


def migrate(url: str, config: Config | None = None, wait: float = WAIT_SECONDS) -> Report:
    """Install or update the schema, and write the queues. Safe to repeat or run twice at once."""
    with _transaction(url) as cursor:
        return upgrade_with_cursor(cursor, config, wait)


def check(url: str, config: Config | None = None) -> Report:
    """Report what `migrate` would do. The queues are compared only if the schema is current."""
    with _transaction(url) as cursor:
        _, report = _inspect(cursor)
        return report if report.changed else Report(queues=_configure(cursor, config, "check"))


def upgrade(connection: Connection, config: Config | None = None) -> Report:
    """`migrate` in the transaction of a SQLAlchemy connection, which the caller commits."""
    if not connection.in_transaction():
        connection.begin()  # SQLAlchemy can't see our statements, and would skip the commit
    with closing(connection.connection.cursor()) as cursor:
        return upgrade_with_cursor(cursor, config)


def upgrade_with_cursor(
    cursor: Any, config: Config | None = None, wait: float = WAIT_SECONDS
) -> Report:
    """`migrate` in the open transaction of a psycopg 3 or psycopg2 cursor."""
    with _savepoint(cursor):
        names = "lock_timeout", "statement_timeout", "check_function_bodies"
        settings = {
            name: _value(cursor, f"select coalesce(current_setting('{name}', true), '')")
            for name in (*names, *install.CITUS_SETTINGS)
        }
        _execute(cursor, install.STAY_ON_COORDINATOR)
        # Another migration is waited for with no limit, since we hold nothing yet.
        _execute(cursor, install.PREPARE)
        current, report = _inspect(cursor)
        _execute(cursor, "set local statement_timeout = 0")
        if report.changed:
            _execute(cursor, install.upgrade_sql(current, wait))
        _execute(cursor, f"set local lock_timeout = '{_LOCK_TIMEOUT}'")
        queues = _configure_when_unlocked(cursor, config, wait)
        # The transaction may be the application's, with more to do.
        for name, value in settings.items():
            _execute(cursor, f"set local {name} = {quote(value)}")
    return replace(report, queues=queues)


def script(
    config: Config | None = None, current: str | None = None, wait: float = WAIT_SECONDS
) -> str:
    """The SQL of `migrate`, for a database at revision `current`, or one with no schema."""
    try:
        install.pending(current)
    except NewerSchema:
        raise InvalidInput(f"this release has no revision {current!r}") from None
    parts = (
        "begin isolation level read committed;",
        install.STAY_ON_COORDINATOR,
        "set local client_encoding = 'UTF8';\nset local statement_timeout = 0;\n",
        install.PREPARE,
        install.upgrade_sql(current, wait),
        _configure_sql(config, "apply"),
        "commit;\n",
    )
    return "\n".join(parts)


def _inspect(cursor: Any) -> tuple[str | None, Report]:
    """The database's revision, and what its schema lacks. Raises if it is a newer release's."""
    installed = schema.Installed()
    # Not `to_regclass`, whose cache may not yet know of the migration that we just waited for.
    if _value(
        cursor,
        "select exists (select from pg_catalog.pg_tables"
        " where schemaname = 'iii' and tablename = 'alembic_version')",
    ):
        installed = schema.Installed.parse(_value(cursor, schema.INSTALLED))
    revisions = tuple(script.revision for script in install.pending(installed.revision))
    if installed.routines_version > schema.ROUTINES_VERSION:
        raise NewerSchema(
            f"the database has version {installed.routines_version} of the routines, which is "
            f"newer than this release's ({schema.ROUTINES_VERSION}); upgrade iii-pgqueue"
        )
    return installed.revision, Report(revisions, definitions=installed.stamp != schema.stamp())


def _configure_when_unlocked(
    cursor: Any, config: Config | None, wait: float
) -> tuple[QueueChange, ...]:
    deadline = time.monotonic() + wait
    while True:
        try:
            with _savepoint(cursor):
                return _configure(cursor, config, "apply")
        except DatabaseError as error:
            if error.sqlstate not in LOCK_FAILURES:
                raise
            if time.monotonic() > deadline:
                raise DatabaseError(
                    f"another transaction kept a queue's settings locked for {wait:g} seconds, "
                    "so nothing was changed; find it in pg_stat_activity",
                    error.sqlstate,
                ) from error
        time.sleep(random.uniform(0.05, 0.3))


def _configure(cursor: Any, config: Config | None, mode: str) -> tuple[QueueChange, ...]:
    differences = json.loads(_value(cursor, _configure_sql(config, mode)))
    return tuple(QueueChange(**each) for each in differences)


def _configure_sql(config: Config | None, mode: str) -> str:
    queues = json.dumps([asdict(queue) for queue in (config or Config()).queues.values()])
    return f"select iii._configure({quote(queues)}, {quote(os_user())}, {quote(mode)})::text;\n"


@contextmanager
def _transaction(url: str) -> Iterator[psycopg.Cursor[Any]]:
    connection, role = login.connect(url)
    try:
        with connection:
            connection.autocommit = False
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row)
            if role is not None:
                cursor.execute("select pg_catalog.set_config('role', %s, true)", [role])
            yield cursor
    except psycopg.Error as error:
        raise DatabaseUnavailable(redact(f"can't reach the database: {error}", url)) from None


@contextmanager
def _savepoint(cursor: Any) -> Iterator[None]:
    """Undo a failed try, which frees its locks and leaves the transaction usable."""
    _execute(cursor, "savepoint iii_migrate")
    try:
        yield
    except DatabaseUnavailable:
        raise
    except Exception:
        _execute(cursor, "rollback to iii_migrate; release iii_migrate")
        raise
    _execute(cursor, "release iii_migrate")


def _value(cursor: Any, statement: str) -> Any:
    _execute(cursor, statement)
    return cursor.fetchone()[0]


def _execute(cursor: Any, statement: str) -> None:
    try:
        cursor.execute(statement)
    except Exception as error:
        # The two drivers' errors share no base class, but both have `diag`.
        diag = getattr(error, "diag", None)
        if diag is None:
            raise
        if diag.sqlstate is None or diag.severity_nonlocalized == "FATAL":
            raise DatabaseUnavailable(f"the connection broke: {error}") from error
        if diag.sqlstate == _REFUSED_CHANGE:
            raise ConfigError(diag.message_primary) from None
        raise DatabaseError(f"can't migrate: {diag.message_primary}", diag.sqlstate) from error
