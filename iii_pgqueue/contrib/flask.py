"""Flask and Flask-SQLAlchemy: `init_app(iii, app, db)`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import click
from flask import Flask, current_app, has_app_context, has_request_context
from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from iii_pgqueue.attempt import Attempt, Transaction, current
from iii_pgqueue.attempt.integration import Integration
from iii_pgqueue.attempt.registry import integration_of
from iii_pgqueue.client.client import Client
from iii_pgqueue.contrib import run_command, translate_advice, with_command
from iii_pgqueue.contrib.sqlalchemy.engine import EngineTransaction, address_of
from iii_pgqueue.contrib.sqlalchemy.sessions import JobSession, Sessions, begun_by_hand, is_undoable
from iii_pgqueue.contrib.sqlalchemy.watcher import Writes, allow_watchers
from iii_pgqueue.errors import ConfigError
from iii_pgqueue.sync_async import Op

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

__all__ = ["init_app"]

# Keys of `session.info`.
_WRITES = "iii_writes"
_ENDING = "iii_ending"


def init_app(iii: Client, app: Flask, db: SQLAlchemy | None = None) -> None:
    """Add `flask iii`, and run each job in an app context. With `db`, share its database."""
    if not isinstance(iii, Client) or not isinstance(app, Flask):
        raise ConfigError("init_app takes the client, then the Flask app: init_app(iii, app, db)")
    database = None if db is None else _Database(app, db)
    integration = iii.internals.registry.integration
    if not isinstance(integration, _FlaskIntegration):
        integration = iii.internals.registry.integration = _FlaskIntegration()
    integration.latest, integration.databases[app] = app, database
    app.extensions["iii"] = iii
    translate_advice(_translate)

    @app.cli.command(
        "iii", add_help_option=False, context_settings={"ignore_unknown_options": True}
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def command(arguments: tuple[str, ...]) -> None:
        """Run and manage background jobs."""
        if db is not None and arguments[:1] == ("worker",):
            db.session.remove()
            for engine in db.engines.values():
                engine.dispose()  # or the worker processes would share its sockets
        run_command(iii, arguments, "flask iii")


def _translate(advice: str) -> str:
    # A worker's own threads have no app context, but the `flask` command marks its process.
    in_app = has_app_context() and "iii" in current_app.extensions
    return (
        with_command(advice, "flask iii")
        if in_app or "FLASK_RUN_FROM_CLI" in os.environ
        else advice
    )


class _Database:
    """One application's Flask-SQLAlchemy."""

    def __init__(self, app: Flask, db: SQLAlchemy) -> None:
        if app.extensions.get("sqlalchemy") is not db:
            raise ConfigError("call db.init_app(app) before init_app(iii, app, db)")
        with app.app_context():
            engine = db.engines.get(None)
        if engine is None or not engine.dialect.driver.startswith("psycopg"):
            raise ConfigError(
                "SQLALCHEMY_DATABASE_URI must be PostgreSQL through psycopg or psycopg2; to keep "
                "the jobs in another database, leave `db` out of init_app"
            )
        self.engine: Engine = engine
        self.sessions: scoped_session[Any] = db.session
        self.url = address_of(engine)
        allow_watchers(engine)

        factory = db.session.session_factory
        if not issubclass(factory.class_, _JobAware):
            factory.class_ = type(factory.class_.__name__, (_JobAware, factory.class_), {})
            event.listen(factory, "after_begin", _follow_writes)
            event.listen(factory, "after_transaction_create", _on_begin)
            # Ahead of the application's own listeners, which may enqueue.
            event.listen(factory, "after_commit", _on_outcome, insert=True)
            event.listen(factory, "after_rollback", _on_outcome, insert=True)
            event.listen(factory, "after_transaction_end", _on_end, insert=True)

    def session(self) -> Session | None:
        """This context's `db.session`, if it has been used."""
        return self.sessions() if has_app_context() and self.sessions.registry.has() else None


class _FlaskIntegration(Integration):
    latest: Flask

    def __init__(self) -> None:
        # A factory may make many applications, as in tests.
        self.databases: WeakKeyDictionary[Flask, _Database | None] = WeakKeyDictionary()

    def _app(self) -> Flask:
        return _current_app(self) or self.latest

    def current_database(self) -> _Database | None:
        app = _current_app(self)
        return None if app is None else self.databases[app]

    def in_request(self) -> bool:
        return has_request_context()

    def database_url(self) -> str | None:
        database = self.databases[self._app()]
        return None if database is None else database.url

    def connection(self, locking: bool = False) -> object | None:
        database = self.current_database()
        session = None if database is None else database.session()
        ending = session is not None and _ENDING in session.info
        if database is not None and locking and current.get() is None and not ending:
            return database.sessions
        if session is None:
            return None
        if _atomic_attempt() is not None:
            # Not the job's buffer, which would outlive the session's rollback.
            return session if session.is_active and is_undoable(session) else None
        writes: Writes | None = session.info.get(_WRITES)
        if ending:
            # From a listener. If only a block has ended, the transaction around it goes on.
            if not session.info[_ENDING] or writes is None:
                return None
            return writes.connection if begun_by_hand(session) or writes.exist() else None
        # After a failed flush the session refuses it.
        if not session.is_active or is_undoable(session):
            return session
        # A view that has only read never commits, so a job that joined it would be lost.
        return session if writes and writes.exist() else None

    def attempt(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        caller = attempt.context.caller
        with (self.latest if caller is None else caller.run(self._app)).app_context():
            try:
                yield from body
            except exc.TimeoutError:
                # The handler went to a full pool by itself, which is not the job's fault.
                if not attempt.handler.atomic:
                    attempt.give_up("released")
                raise

    def session(self, attempt: Attempt) -> Session | None:
        database = self.current_database()
        return database.sessions() if database and attempt.handler.atomic else None

    def transaction(self, attempt: Attempt) -> Transaction | None:
        # An event loop can't wait for the engine's pool, and a handler that is not atomic
        # would need two connections from it at once.
        database, handler = self.current_database(), attempt.handler
        if database is None or handler.is_async or not handler.atomic:
            return None
        return EngineTransaction(database.engine)


class _JobAware(JobSession):
    """Mixed into `db.session`, whose own `get_bind` ignores a connection given as `bind=`."""

    def get_bind(self, *arguments: Any, **options: Any) -> Engine | Connection:
        bind = super().get_bind(*arguments, **options)
        attempt = current.get()
        if attempt is None or not attempt.handler.atomic:
            return bind
        integration = integration_of(attempt)
        database = (
            integration.current_database() if isinstance(integration, _FlaskIntegration) else None
        )
        if database is None or bind.engine is not database.engine:
            return bind
        if attempt.state != "running":
            return bind
        return _sessions_of(attempt, database).link(self).used_by(self)

    def in_job(self) -> bool:
        return _atomic_attempt() is not None


def _current_app(integration: _FlaskIntegration) -> Flask | None:
    app = current_app._get_current_object() if has_app_context() else None  # type: ignore[attr-defined]
    return app if app is not None and app in integration.databases else None


def _atomic_attempt() -> Attempt | None:
    attempt = current.get()
    return attempt if attempt and attempt.handler.atomic and not attempt.succeeded else None


def _sessions_of(attempt: Attempt, database: _Database) -> Sessions:
    sessions = Sessions.of(attempt)
    sessions.current = database.session
    return sessions


def _on_begin(session: Session, began: SessionTransaction) -> None:
    if began.parent is None and (attempt := _atomic_attempt()) is not None:
        Sessions.of(attempt).began(session)


def _follow_writes(session: Session, _: SessionTransaction, connection: Connection) -> None:
    if _atomic_attempt() is not None or _WRITES in session.info:
        return
    if connection.engine is session.get_bind().engine:
        session.info[_WRITES] = Writes(connection)


def _on_outcome(session: Session) -> None:
    """Until its transaction is closed, a session that has committed or rolled back runs no SQL."""
    session.info[_ENDING] = session.in_nested_transaction()


def _on_end(session: Session, ended: SessionTransaction) -> None:
    session.info.pop(_ENDING, None)
    if ended.parent is None:
        if writes := session.info.pop(_WRITES, None):
            writes.stop()
        if (attempt := _atomic_attempt()) is not None:
            Sessions.of(attempt).ended(session)
