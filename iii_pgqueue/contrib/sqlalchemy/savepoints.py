"""Gives each session that shares a job's connection a transaction of its own, made of savepoints.

Savepoints form one stack, so a rollback undoes all that followed, whoever did it. A savepoint is
therefore kept only while it holds writes that its session may still undo. Where one session's
rollback would still take another's work along, the attempt fails and says so.
"""

from __future__ import annotations

import itertools
from contextlib import closing
from dataclasses import dataclass

from psycopg.pq import TransactionStatus

from iii_pgqueue.attempt import Transaction
from iii_pgqueue.contrib.sqlalchemy.statements import Block, Wrote
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import Op

ENTANGLED = (
    "a session was rolled back or closed with uncommitted writes, and on the job's one connection "
    "that also undoes what another session wrote or enqueued after them. Commit or roll back each "
    "session's writes before another one writes, as in a nested `app.app_context()`"
)
# A savepoint that has written holds a lock on its own transaction id, until it is released.
_WRITERS = """select pg_catalog.count(*) from pg_catalog.pg_locks
    where pid = pg_catalog.pg_backend_pid() and locktype = 'transactionid'"""


@dataclass(slots=True)
class _Level:
    owner: object
    """The session that may undo it, or None once it is committed."""
    name: str | None
    """None for a `begin_nested()` block, whose savepoint SQLAlchemy sends and ends."""
    wrote: Wrote
    blocks: int = 0
    """How many of the handler's `transaction()` blocks were open when it was made."""
    holds_others: bool = False
    """Whether work that is not its owner's has been released into it."""


class Savepoints:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._levels: list[_Level] = []
        self._numbers = itertools.count()

    def forget(self) -> None:
        """The transaction is about to end, and they with it."""
        self._levels.clear()

    def first(self, owner: object) -> list[str]:
        """What to send with the transaction's BEGIN, if this session is about to use it."""
        return self._push(owner, Wrote.NO)

    def _push(self, owner: object, kind: Wrote) -> list[str]:
        name = f"iii_session_{next(self._numbers)}"
        self._levels.append(_Level(owner, name, kind, self._transaction.open_blocks))
        probe = [f"savepoint {name}_probe"] if kind is Wrote.MAYBE else []
        return [f"savepoint {name}", *probe]

    def held_by(self, owner: object) -> bool:
        return any(level.owner is owner for level in self._levels)

    def has_written(self, owner: object) -> Op[bool]:
        yield from self.release_unneeded()
        return any(level.owner is owner and level.wrote for level in self._levels)

    def release_unneeded(self) -> Op[None]:
        """This also finds out whether a session's SQL text has written."""
        if self._levels and not self._aborted:
            yield from self._send((yield from self._unneeded()))

    def covers(self, owner: object, kind: Wrote | Block) -> bool:
        """Whether the top savepoint will do for this statement. If so, it notes the statement."""
        if not self._levels:
            return owner is None
        top = self._levels[-1]
        if top.owner is not owner or isinstance(kind, Block):
            return False
        if kind and not top.wrote and top.name:
            # While the session had only read, others may have written: that is not its to undo.
            shared = self._transaction.lent or top.holds_others
            if shared or kind is Wrote.MAYBE:  # which needs a probe
                return False
        top.wrote = max(top.wrote, kind)
        return True

    def before(self, owner: object, kind: Wrote | Block) -> Op[None]:
        """Prepare for a session's statement or, with no owner, for one that no session may undo."""
        if isinstance(kind, Block) and kind is not Block.OPEN:
            yield from self._end_block(kind)
        elif self._aborted:
            pass  # the statement will fail, with the driver's own words
        elif kind is Block.OPEN:
            yield from self.before(owner, Wrote.MAYBE)
            self._levels.append(_Level(owner, None, Wrote.NO))
        elif not self.covers(owner, kind):
            # A session's own is left in place: the handler's `transaction()` block may lie above.
            own = self._levels and self._levels[-1].owner is owner
            statements = [] if own else (yield from self._unneeded())
            if not self.covers(owner, kind):
                statements += self._push(owner, kind)
            yield from self._send(statements)

    def commit(self, owner: object) -> Op[None]:
        self._disown(owner)
        # Otherwise the release goes with the next savepoint, and most often there is none.
        if self._transaction.lent:
            yield from self._send((yield from self._unneeded()))

    def roll_back(self, owner: object) -> Op[None]:
        aborted = self._aborted
        statements = [] if aborted else (yield from self._unneeded())
        own = [at for at, level in enumerate(self._levels) if level.owner is owner]
        written = [at for at in own if self._levels[at].wrote]
        if undone := written[:1] or (own[-1:] if aborted else []):
            name = self._levels[undone[0]].name
            self._drop(undone[0], owner)
            statements += [f"rollback to {name}", f"release {name}"]
        self._disown(owner)
        yield from self._send(statements)

    def _disown(self, owner: object) -> None:
        for level in self._levels:
            if level.owner is owner:
                level.owner = None

    def _end_block(self, kind: Block) -> Op[None]:
        blocks = [at for at, level in enumerate(self._levels) if level.name is None]
        if not blocks:
            return
        at = blocks[-1]
        block, beneath = self._levels[at], self._levels[at - 1]
        yield from self.release_unneeded()
        if kind is Block.ROLL_BACK:
            self._drop(at, block.owner)
            return
        for level in self._levels[at:]:
            beneath.wrote = max(beneath.wrote, level.wrote)
            beneath.holds_others |= _is_anothers(level, block.owner)
            if level.wrote and level.owner not in (None, block.owner):
                self._refuse()  # that session could no longer roll back
        del self._levels[at:]

    def _drop(self, at: int, owner: object) -> None:
        if any(_is_anothers(level, owner) for level in self._levels[at:]):
            self._refuse()
        del self._levels[at:]

    def _refuse(self) -> None:
        # Raised at the commit: a handler that goes on to fail has a better error of its own.
        self._transaction.misuse = self._transaction.misuse or TransactionError(ENTANGLED)

    def _unneeded(self) -> Op[list[str]]:
        """Pop those that hold nothing to undo, and return the SQL that releases them."""
        levels, lowest = self._levels, None
        # A release would also end a block that was opened since.
        blocks = self._transaction.open_blocks
        while levels and (top := levels[-1]).name and top.blocks >= blocks:
            if top.wrote is Wrote.MAYBE and (top.owner is not None or len(levels) > 1):
                if lowest:
                    yield _Sql(self._transaction, f"release {lowest}")
                    lowest = None
                writers = yield _Sql(self._transaction, _WRITERS)
                left = yield _Sql(self._transaction, f"release {top.name}_probe; {_WRITERS}")
                top.wrote = Wrote.YES if left < writers else Wrote.NO
            if top.wrote and top.owner is not None:
                break
            lowest = levels.pop().name
            if levels and (top.wrote or top.holds_others):
                levels[-1].holds_others = True
        return [f"release {lowest}"] if lowest else []

    def _send(self, statements: list[str]) -> Op[None]:
        if statements:
            yield _Sql(self._transaction, "; ".join(statements))

    @property
    def _aborted(self) -> bool:
        return self._transaction.status() == TransactionStatus.INERROR


def _is_anothers(level: _Level, owner: object) -> bool:
    return level.holds_others or (level.owner is not owner and level.wrote is not Wrote.NO)


class _Sql:
    """Statements on the job's connection, past SQLAlchemy. The answer is the last one's value."""

    def __init__(self, transaction: Transaction, text: str) -> None:
        self._transaction, self._text = transaction, text.encode()

    def run(self) -> object:
        connection = self._transaction.connection()
        with closing(connection.cursor()) as cursor:
            cursor.execute(self._text)
            while hasattr(connection, "pgconn") and cursor.nextset():  # psycopg2 is there already
                pass
            return cursor.fetchall()[0][0] if cursor.description else None

    async def run_async(self) -> object:
        if not hasattr(self._transaction.connection(), "pgconn"):
            return self.run()
        cursor = await self._transaction.async_connection().cursor().execute(self._text)
        while cursor.nextset():
            pass
        return (await cursor.fetchall())[0][0] if cursor.description else None
