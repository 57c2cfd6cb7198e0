"""What `django.db.connection` is in a worker. Both kinds extend the project's own backend."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import psycopg
from django.db import transaction
from django.db.backends.signals import connection_created
from psycopg.adapt import AdaptersMap

from iii_pgqueue.attempt import Attempt, Transaction, current
from iii_pgqueue.errors import TransactionError
from iii_pgqueue.sync_async import run

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Backend
else:
    _Backend = object

_OWN_CONNECTIONS = threading.Semaphore(32)


@cache
def _derive(mixin: type, backend: type) -> type:
    return type(mixin.__name__, (mixin, backend), {"backend": backend})


class _Wrapper(_Backend):
    backend: type

    @classmethod
    def like(cls, usual: _Backend) -> Self:
        mixin: type = cls
        backend: type = usual.backend if isinstance(usual, _Wrapper) else type(usual)
        wrapper: Self = _derive(mixin, backend)(usual.settings_dict, usual.alias)
        return wrapper


class JobWrapper(_Wrapper):
    """Inside an `atomic()` that is the job's transaction, and that opens at the first query."""

    _attempt: Attempt | None = None

    def __init__(self, settings_dict: dict[str, Any], alias: str) -> None:
        # The worker supplies the connection, with its transaction open and its role set.
        ours = ("pool", "isolation_level", "assume_role")
        options = {k: v for k, v in settings_dict["OPTIONS"].items() if k not in ours}
        super().__init__(settings_dict | {"OPTIONS": options}, alias)

    def enter(self, attempt: Attempt, usual: _Backend) -> None:
        self._attempt = attempt
        self.in_atomic_block, self.needs_rollback, self.rollback_exc = True, False, None
        self.savepoint_ids, self.run_on_commit = [], []
        self.atomic_blocks = [transaction.atomic(self.alias)]
        # So that `assertNumQueries` and `execute_wrapper` around `drain` see the job's queries.
        self.force_debug_cursor, self.queries_log = usual.force_debug_cursor, usual.queries_log
        self.execute_wrappers = list(usual.execute_wrappers)

    def leave(self) -> list[Callable[[], object]]:
        """Returns the `on_commit` callbacks."""
        self._attempt = self.connection = None
        return [entry[1] for entry in self.run_on_commit]

    def connect(self) -> None:
        if self._attempt is None:
            raise TransactionError("this connection belonged to a job that has ended")
        self.Database = _Driver(run(self._attempt.join()))
        self.connection = self.get_new_connection(self.get_connection_params())
        self.autocommit = True  # or Django would commit after setting the time zone
        self.init_connection_state()
        self.autocommit = False
        connection_created.send(sender=self.backend, connection=self)

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        # A job with no transaction commits later, in a batch, too late for its callbacks.
        self.ensure_connection()
        super().on_commit(func, robust)

    def close(self) -> None:
        """Code that was written for other queues closes connections; this one is the job's."""

    def close_if_unusable_or_obsolete(self) -> None:
        """As for `close`."""


class _Driver:
    """Stands in for the psycopg module, beneath whatever a backend adds to a new connection."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def __getattr__(self, name: str) -> Any:
        return getattr(psycopg, name)

    def connect(self, context: Any, cursor_factory: Any, **_: object) -> psycopg.Connection[Any]:
        connection = self._transaction.another_connection()
        connection._adapters = AdaptersMap(context.adapters)
        connection.cursor_factory = cursor_factory
        return connection


class WaitingWrapper(_Wrapper):
    """A connection apart from the job's transaction. Where there is none to be had, it waits."""

    _counted = False

    def get_new_connection(self, conn_params: Any) -> Any:
        attempt = current.get()
        if attempt is None:
            return super().get_new_connection(conn_params)
        pause = 0.05
        with attempt.untimed():
            while True:
                if attempt.revoked is not None:
                    attempt.check()
                self._counted = self._counted or _OWN_CONNECTIONS.acquire(timeout=0.5)
                if not self._counted:
                    continue
                try:
                    return super().get_new_connection(conn_params)
                except psycopg.OperationalError:
                    self._uncount()
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2, 1.0)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._uncount()

    def _uncount(self) -> None:
        if self._counted:
            self._counted = False
            _OWN_CONNECTIONS.release()
