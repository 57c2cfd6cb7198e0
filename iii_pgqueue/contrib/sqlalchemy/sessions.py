"""The sessions of one attempt, and the SQLAlchemy connections that put them in its transaction."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, SessionTransaction

from iii_pgqueue.attempt import Attempt, Transaction
from iii_pgqueue.attempt.guarded import OVERLAP
from iii_pgqueue.attempt.participant import Participant
from iii_pgqueue.attempt.transaction import ENDED
from iii_pgqueue.contrib.sqlalchemy.engine import wrap, wrap_async
from iii_pgqueue.contrib.sqlalchemy.savepoints import Savepoints
from iii_pgqueue.contrib.sqlalchemy.statements import Wrote, kind_of
from iii_pgqueue.contrib.sqlalchemy.watcher import Watcher
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import Op, run, run_async

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession


def has_pending(session: Session) -> bool:
    """Whether a flush would write something."""
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


class JobSession(Session):
    begun: SessionTransaction | None = None
    """The last transaction that `begin()` made, as opposed to a first statement or a block."""

    def begin(self, nested: bool = False) -> SessionTransaction:
        began = super().begin(nested)
        self.begun = self.begun if nested else began
        return began

    def __exit__(self, type_: Any, value: Any, traceback: Any) -> None:
        """In a job, `with session() as s:` keeps what it added, as the handler's end would."""
        if type_ is None and self.in_job():
            self.commit()
        super().__exit__(type_, value, traceback)

    def in_job(self) -> bool:
        return True


class _OwnSession(JobSession):
    """One that we make, and not a framework."""

    link: Link

    def get_bind(self, *_: Any, **__: Any) -> Engine | Connection:
        return self.link.used_by(self)


class Sessions(Participant):
    current: Callable[[], Session | None] | None = None
    """A framework's session for the running code. Without one, it is the session last used."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._open: dict[Session, None] = {}
        """Those in a transaction, in the order in which they began."""
        self._plain: _OwnSession | None = None
        self._async: AsyncSession | None = None
        self._making_async = asyncio.Lock()
        self._link: Link | None = None
        self._savepoints: Savepoints | None = None
        self.last_used: Session | None = None

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        for participant in attempt.participants:
            if isinstance(participant, cls):
                return participant
        attempt.add_participant(made := cls(attempt))
        return made

    def began(self, session: Session) -> None:
        self._open[session] = None

    def ended(self, session: Session) -> None:
        self._open.pop(session, None)

    def plain(self) -> Session:
        if self._plain is None:
            session = _OwnSession()
            session.link = self.link(session)
            session.bind = session.link.connection
            self._plain = self._plain or session
        return self._plain

    async def asynchronous(self) -> AsyncSession:
        async with self._making_async:
            if self._async is None:
                session = _async_session_class()(expire_on_commit=False)
                along = partial(self._first_savepoint, session.sync_session)
                transaction = await run_async(self._attempt.join(along))
                # A test's psycopg2 connection has no async form, and a test can afford to block.
                if hasattr(transaction.connection(), "pgconn"):
                    link = self._new_link(transaction, await wrap_async(transaction))
                else:
                    link = self.link(session.sync_session)
                session.sync_session.link = link  # type: ignore[attr-defined]
                self._async = session
        return self._async

    def link(self, user: Session) -> Link:
        """The connection of the sessions that are not async."""
        if self._link is None:
            transaction = run(self._attempt.join(partial(self._first_savepoint, user)))
            owner = transaction.owner
            connection = owner if isinstance(owner, Connection) else wrap(transaction)
            # Another task of the job may have made one meanwhile.
            self._link = self._link or self._new_link(transaction, connection)
        return self._link

    def _first_savepoint(self, session: Session, transaction: Transaction) -> list[str]:
        return self._new_savepoints(transaction).first(session)

    def _new_savepoints(self, transaction: Transaction) -> Savepoints:
        self._savepoints = savepoints = Savepoints(transaction)
        transaction.before_call = self._place_effect
        transaction.before_lending = savepoints.release_unneeded
        return savepoints

    def _new_link(self, transaction: Transaction, connection: Connection) -> Link:
        savepoints = self._savepoints or self._new_savepoints(transaction)
        borrowers = transaction.borrowers = transaction.borrowers or ExitStack()
        link = Link(self, savepoints, transaction, connection)
        borrowers.callback(link.close)
        borrowers.callback(self._close)
        return link

    def _place_effect(self) -> Op[None]:
        """An enqueue or a state write shares the fate of the session's writes, if it has any."""
        savepoints = self._savepoints
        assert savepoints is not None
        used = self.current() if self.current else self.last_used
        active = [each for each in (used, *self._own()) if each is not None and each.is_active]
        session = next(filter(is_undoable, active), active[0] if active else None)
        if session is not None and is_undoable(session):
            yield self._step(session, Session.connection)  # sends the savepoints that it put off
        elif session is not None and not (yield from savepoints.has_written(session)):
            session = None
        yield from savepoints.before(session, Wrote.MAYBE)

    def _own(self) -> list[Session]:
        made = self._plain, None if self._async is None else self._async.sync_session
        return [session for session in made if session is not None and session.in_transaction()]

    def _all(self) -> list[Session]:
        return list(dict.fromkeys([*self._open, *self._own()]))

    def _step(self, session: Session, action: Callable[[Session], object]) -> _OnSession:
        is_async = self._async is not None and session is self._async.sync_session
        return _OnSession(session, self._async if is_async else None, action)

    def flush(self) -> Op[None]:
        for session in self._all():
            if has_pending(session):
                yield self._step(session, lambda each: each.flush())

    def open_block(self) -> str | None:
        for session in self._all():
            if session.in_nested_transaction():
                return "a begin_nested() block"
            if begun_by_hand(session):
                return "a session.begin() block"
        return None

    def before_commit(self) -> Op[None]:
        yield from self._end_all(lambda session: session.commit())

    def before_rollback(self) -> Op[None]:
        yield from self._end_all(lambda session: session.rollback())

    def _end_all(self, end: Callable[[Session], object]) -> Op[None]:
        """So that the sessions' objects and listeners learn what becomes of their writes."""
        if self._savepoints is not None:
            self._savepoints.forget()
        for session in reversed(self._all()):
            yield self._step(session, end)
        if self._savepoints is not None:
            self._savepoints.forget()

    def _close(self) -> None:
        assert self._savepoints is not None
        self._savepoints.forget()
        for session in reversed(self._all()):
            with suppress(Exception):  # a block left open, on a connection that may be lost
                session.close()


def begun_by_hand(session: Session) -> bool:
    """Whether `begin()` was called, which promises a commit or a rollback."""
    transaction = session.get_transaction()
    return transaction is not None and transaction is getattr(session, "begun", None)


def is_undoable(session: Session) -> bool:
    """Whether it is in a block, or holds changes, whose rollback should undo an enqueue too."""
    return session.in_nested_transaction() or begun_by_hand(session) or has_pending(session)


class Link(Watcher):
    """A SQLAlchemy connection in the job's transaction, which sessions take turns on."""

    def __init__(
        self,
        sessions: Sessions,
        savepoints: Savepoints,
        transaction: Transaction,
        connection: Connection,
    ) -> None:
        self.savepoints = savepoints
        self.joined: set[Session] = set()
        self._sessions = sessions
        self.transaction = transaction
        self._user: Session | None = None
        self._joining: Session | None = None
        self.watch(connection)
        # A session joins by calling this. SQLAlchemy's own savepoints must end in the reverse of
        # the order in which they began, which two sessions' transactions need not.
        connection.begin_nested = self._begin_nested  # type: ignore[method-assign]

    def used_by(self, session: Session) -> Connection:
        """A session asks for its connection before each statement and each flush."""
        # Not in a cursor event: SQLAlchemy closes a connection that a wait passes through there.
        self.transaction.check()
        self._user = self._sessions.last_used = session
        self._joining = None if session in self.joined else session
        session.join_transaction_mode = "create_savepoint"
        return self.connection

    def drive(self, op: Op[None]) -> None:
        if self.connection.dialect.is_async:
            adapted: Any = self.connection.connection.dbapi_connection
            adapted.run_async(lambda _: run_async(op))
        else:
            run(op)

    def close(self) -> None:
        del self.connection.begin_nested
        self.stop()
        if self.connection is not self.transaction.owner:
            with suppress(Exception):
                self.connection.close()

    def _begin_nested(self) -> Any:
        session, self._joining = self._joining, None
        if session is None:
            return Connection.begin_nested(self.connection)
        return _SessionTransaction(self, session)

    def before_statement(self, statement: str, parameters: Any, context: Any) -> None:
        kind, user = kind_of(context), self._user if self._user in self.joined else None
        if self.connection is self.transaction.owner:  # the job's own connections do this
            self.transaction.note_use()
            if first := self.transaction.before_statement(statement, parameters):
                run(first)
        if not self.savepoints.covers(user, kind):
            self.drive(self.savepoints.before(user, kind))

    def after_statement(self, context: Any) -> None:
        # Later, a write through `job.connection` would be taken for this statement's.
        if self.transaction.lent and kind_of(context) is Wrote.MAYBE:
            self.drive(self.savepoints.release_unneeded())

    def on_rollback(self) -> None:
        self.transaction.misuse = TransactionError(ENDED)


class _SessionTransaction:
    """What a session takes for its savepoint."""

    def __init__(self, link: Link, session: Session) -> None:
        self._link, self._session = link, session
        self.is_active = True
        link.joined.add(session)

    def commit(self) -> None:
        self._end(self._link.savepoints.commit)

    def rollback(self) -> None:
        self._end(self._link.savepoints.roll_back)

    close = rollback

    def _end(self, end: Callable[[Session], Op[None]]) -> None:
        link, self.is_active = self._link, False
        link.joined.discard(self._session)
        if link.savepoints.held_by(self._session) and not link.connection.invalidated:
            link.drive(end(self._session))


class _OnSession:
    """The step that does something to a session, which may lie beneath an `AsyncSession`."""

    def __init__(
        self, session: Session, outer: AsyncSession | None, action: Callable[[Session], object]
    ) -> None:
        self._session, self._outer, self._action = session, outer, action

    def run(self) -> None:
        if self._outer is None:
            self._action(self._session)
            return
        assert isinstance(self._session, _OwnSession)
        if self._session.link.transaction.turn.held_by_task:
            raise TransactionError(OVERLAP)
        # On a loop of its own, since a plain call has stopped the handler's.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copy_context().run, asyncio.run, self.run_async()).result()

    async def run_async(self) -> None:
        if self._outer is None:
            self._action(self._session)
        else:
            await self._outer.run_sync(self._action)


@cache
def _async_session_class() -> type[AsyncSession]:
    """Made late, since SQLAlchemy's asyncio extension needs greenlet."""
    from sqlalchemy.ext.asyncio import AsyncSession

    class AsyncJobSession(AsyncSession):
        sync_session_class = _OwnSession

        async def __aexit__(self, type_: Any, value: Any, traceback: Any) -> None:
            if type_ is None:
                await self.commit()
            await super().__aexit__(type_, value, traceback)

    return AsyncJobSession
