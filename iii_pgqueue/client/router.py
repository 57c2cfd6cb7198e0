"""Decides where a client's call runs: on a given connection, in the running job, or by itself."""

from __future__ import annotations

from iii_pgqueue.attempt import Attempt, current
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.config import ConfigSource, resolve_database_url
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import ConfigError


class Router:
    def __init__(self, address: str | None, config: ConfigSource, registry: Registry) -> None:
        self.address = address
        self.config = config
        self.registry = registry
        self._pool: Pool | None = None

    def point_at(self, address: str | None) -> None:
        """Use another database from now on."""
        self.close()
        self.address, self._pool = address, None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    @property
    def pool(self) -> Pool:
        """Made on first use, so that the environment may be set after the client is."""
        # A framework's database may change, as when its tests begin.
        hosted = self.registry.integration.database_url() if self.address is None else None
        if self._pool is None or hosted not in (None, self._pool.url):
            self.close()
            self._pool = Pool(hosted or resolve_database_url(self.address, self.config))
        return self._pool

    def attempt(self) -> Attempt | None:
        """The running attempt, if it is on this client's database."""
        attempt = current.get()
        if attempt is None or attempt.succeeded:
            return None
        if attempt.context.registry is self.registry:
            return attempt
        try:
            return attempt if self.pool.url == attempt.context.url else None
        except ConfigError:  # this client names no database, so it can only mean the job's
            return attempt

    def target(self, connection: object = None, locking: bool = False) -> Executor:
        if connection is None:
            connection = self.registry.integration.connection(locking)
        if connection is not None:
            return Borrowed(connection)
        attempt = self.attempt()
        if attempt is not None and self.registry.immediate:
            attempt.check()
            return attempt.context
        return attempt or self.pool

    def reader(self, connection: object = None) -> Executor:
        """Like `target`, but it opens no transaction for a job that has none."""
        target = self.target(connection)
        return target.context if type(target) is Attempt and not target.transaction else target

    def job_id(self) -> str | None:
        attempt = self.attempt()
        return attempt.id if attempt else None
