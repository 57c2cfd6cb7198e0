"""Following the statements on one of an engine's connections.

The listeners are the engine's, since adding them to each connection costs more than a query does.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection, Dialect, Engine, event

from iii_pgqueue.contrib.sqlalchemy.statements import Block, Wrote, kind_of

_WATCHERS = "iii_watchers"
# By dialect, since what `execution_options` derives from an engine shares that and its listeners.
_listened_to: WeakSet[Dialect] = WeakSet()


def allow_watchers(engine: Engine) -> None:
    """Best called before the engine is in use, since adding a listener is not thread-safe."""
    if engine.dialect not in _listened_to:
        _listened_to.add(engine.dialect)
        event.listen(engine, "before_cursor_execute", _before)
        event.listen(engine, "after_cursor_execute", _after, insert=True)
        event.listen(engine, "rollback", _on_rollback, insert=True)


def _watchers(connection: Connection) -> tuple[Watcher, ...]:
    return getattr(connection, _WATCHERS, ())


def _before(connection: Connection, _: Any, text: str, values: Any, context: Any, __: bool) -> None:
    for watcher in _watchers(connection):
        watcher.before_statement(text, values, context)


def _after(connection: Connection, _: Any, __: str, ___: Any, context: Any, ____: bool) -> None:
    for watcher in _watchers(connection):
        watcher.after_statement(context)


def _on_rollback(connection: Connection) -> None:
    for watcher in _watchers(connection):
        watcher.on_rollback()


class Watcher:
    connection: Connection

    def watch(self, connection: Connection) -> None:
        allow_watchers(connection.engine)
        self.connection = connection
        setattr(connection, _WATCHERS, (*_watchers(connection), self))

    def stop(self) -> None:
        others = tuple(each for each in _watchers(self.connection) if each is not self)
        setattr(self.connection, _WATCHERS, others)

    def before_statement(self, statement: str, parameters: Any, context: Any) -> None:
        pass

    def after_statement(self, context: Any) -> None:
        pass

    def on_rollback(self) -> None:
        pass


class Writes(Watcher):
    """Follows a request's connection, to know, mostly without asking, whether it has written."""

    def __init__(self, connection: Connection) -> None:
        self._levels = [Wrote.NO]
        self.watch(connection)

    def exist(self) -> bool:
        if max(self._levels) is Wrote.MAYBE:
            question = "select pg_catalog.pg_current_xact_id_if_assigned() is not null"
            if self.connection.exec_driver_sql(question).scalar():
                # The lowest that may have, since undoing a later block would not undo its write.
                self._levels[self._levels.index(Wrote.MAYBE)] = Wrote.YES
            else:
                self._levels = [Wrote.NO] * len(self._levels)
        return Wrote.YES in self._levels

    def after_statement(self, context: Any) -> None:
        levels, kind = self._levels, kind_of(context)
        if isinstance(kind, Wrote):
            levels[-1] = max(levels[-1], kind)
        elif kind is Block.OPEN:
            levels.append(Wrote.NO)
        elif len(levels) > 1:
            ended = levels.pop()
            if kind is Block.RELEASE:
                levels[-1] = max(levels[-1], ended)
