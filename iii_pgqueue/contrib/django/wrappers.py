"""What `django.db.connection` is during an attempt. Each attempt gets an object of its own.

So nothing that a handler or a hook sets on it, such as a tenant, reaches the next job.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

import psycopg
from django.db import Error, transaction
from django.db.backends.signals import connection_created
from psycopg.adapt import AdaptersMap

from iii_pgqueue.attempt import Attempt, Transaction, current
from iii_pgqueue.attempt.attempt import Waiting
from iii_pgqueue.attempt.steps import running_step
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import Blocking, Op, run

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Backend
else:
    _Backend = object

# The worker supplies the job's connection, with its transaction open and its role set.
_NOT_FOR_JOBS = ("pool", "isolation_level", "assume_role")


def new_wrapper(backend: type, settings_dict: dict[str, Any], alias: str) -> JobWrapper:
    own = settings_dict | {"OPTIONS": dict(settings_dict["OPTIONS"])}
    wrapper: JobWrapper = _extend(backend)(own, alias)
    return wrapper


@cache
def _extend(backend: type) -> type:
    return type("JobWrapper", (JobWrapper, backend), {"backend": backend, "_adapting": {}})


class JobWrapper(_Backend):
    """Extends the project's own backend.

    Between `join` and `leave` it is inside an `atomic()` that is the job's transaction, and that
    opens at the first query. Otherwise it has a connection of its own, which it waits for.
    """

    backend: ClassVar[type]
    _adapting: ClassVar[dict[object, dict[str, Any]]]
    _makes_its_own: ClassVar[bool] = False
    joined: Attempt | None = None
    from_steps: list[object]
    """The entries of `run_on_commit` that the running step made."""
    _on_close: Callable[[], object] | None = None

    def join(self, attempt: Attempt) -> None:
        self.joined, self._options = attempt, self.settings_dict["OPTIONS"]
        options = {key: value for key, value in self._options.items() if key not in _NOT_FOR_JOBS}
        self.settings_dict["OPTIONS"] = options
        self.from_steps = []
        self.in_atomic_block, self.atomic_blocks = True, [transaction.atomic(self.alias)]

    def leave(self) -> list[Callable[[], object]]:
        """Returns the `on_commit` callbacks."""
        callbacks = [entry[1] for entry in self.run_on_commit]
        self.forget_connection()
        self.joined, self.settings_dict["OPTIONS"] = None, self._options
        self.in_atomic_block, self.atomic_blocks, self.run_on_commit = False, [], []
        return callbacks

    def forget_connection(self) -> None:
        """Drop what was known of the session, such as the search path that a backend has set."""
        if self.connection is not None:
            self.connection, callbacks = None, self.run_on_commit
            super().close()
            self.run_on_commit = callbacks
        self.savepoint_ids, self.needs_rollback, self.rollback_exc = [], False, None

    def connect(self) -> None:
        if self.joined is None:
            return super().connect()
        # Or Django would set it, in a round trip of its own for each job.
        zone = self.timezone_name
        driver = _Driver(run(self.joined.lend(lambda new: new.setting_time_zone(zone))))
        self.connection = self._prepare(driver)
        self.autocommit = True  # or Django would commit after setting the time zone
        self.init_connection_state()
        self.autocommit = False
        connection_created.send(sender=self.backend, connection=self)
        return None

    def _prepare(self, driver: _Driver) -> Any:
        """The job's connection, with whatever the backend adds to a new one, such as adapters."""
        # Asked for once, since a backend may call a service for the password that comes with them.
        key = self.timezone, self._options.get("server_side_binding")
        if (parameters := self._adapting.get(key)) is None:
            parameters = self._adapting[key] = self.get_connection_params()
        if not self._makes_its_own:
            self.Database = driver
            try:
                made = super().get_new_connection(dict(parameters))
            finally:
                del self.Database
            if driver.used:
                return made
            # It went past `Database`, so what it made is not in the job's transaction.
            made.close()
            type(self)._makes_its_own = True
        return driver.connect(**parameters)

    def get_new_connection(self, conn_params: Any) -> Any:
        attempt = current.get()
        if attempt is None:
            return super().get_new_connection(conn_params)
        connect, pause = super().get_new_connection, 0.05
        self._give_turn_back()
        # A job that holds one connection and waits for another may wait for ever, so that is timed.
        with nullcontext() if attempt.transaction else attempt.untimed():
            attempt.waiting = waiting = Waiting("no connection is free", time.monotonic())
            try:
                while True:
                    if attempt.revoked is not None:
                        attempt.check()
                    own = _OwnConnection(partial(connect, conn_params))
                    try:
                        run(attempt.context.connect(attempt, own))
                    except DatabaseUnavailable as error:
                        attempt.waiting = waiting._replace(reason=str(error))
                    else:
                        self._on_close = own.on_close
                        return own.made
                    time.sleep(pause * random.uniform(0.5, 1))
                    pause = min(pause * 2, 1.0)
                    conn_params = self.get_connection_params()  # the password may have changed
            finally:
                attempt.waiting = None

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        if self.joined is not None:
            # A job with no transaction commits later, in a batch, too late for its callbacks.
            self.ensure_connection()
            self.joined.check()
        super().on_commit(func, robust)
        if self.joined is not None and running_step.get() is not None:
            self.from_steps.append(self.run_on_commit[-1])

    def validate_no_broken_transaction(self) -> None:
        """Django calls this before each query. Once a wait has begun, a query raises it again."""
        if self.joined is not None and self.joined.halt is not None:
            raise self.joined.halt
        super().validate_no_broken_transaction()

    def close(self) -> None:
        # Code that was written for other queues closes connections; this one may be the job's.
        if self.joined is None:
            try:
                super().close()
            finally:
                self._give_turn_back()

    def close_if_unusable_or_obsolete(self) -> None:
        if self.joined is None:
            super().close_if_unusable_or_obsolete()

    def _give_turn_back(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()


def close_for_good(wrapper: _Backend) -> None:
    """Whatever CONN_MAX_AGE says, since a worker may have a thousand threads."""
    if wrapper.connection is not None:
        wrapper.in_atomic_block = wrapper.closed_in_transaction = False
        wrapper.atomic_blocks.clear()
        with suppress(Error):
            wrapper.close()


class _OwnConnection:
    """One that Django opens apart from the job's transaction. It counts in `--max-connections`."""

    pool_capacity: int | None = None
    on_close: Callable[[], object] | None = None
    made: Any = None

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect

    def connect(self) -> Op[None]:
        try:
            self.made = yield Blocking(self._connect)
        except psycopg.OperationalError as error:
            reason = " ".join(str(error).split())
            raise DatabaseUnavailable(f"Django can't connect: {reason}") from None


class _Driver:
    """Stands in for the psycopg module, beneath whatever a backend adds to a new connection."""

    used = False

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def __getattr__(self, name: str) -> Any:
        return getattr(psycopg, name)

    def connect(self, context: Any, cursor_factory: Any, **_: object) -> psycopg.Connection[Any]:
        self.used = True
        connection = self._transaction.another_connection(AdaptersMap(context.adapters))
        connection.cursor_factory = cursor_factory
        return connection
