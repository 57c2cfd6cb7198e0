"""Reads for someone who is watching, and must be told soon if the database hangs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from iii_pgqueue.db.call import Call
from iii_pgqueue.db.connection import BEGIN
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import Op

PROMPT_SECONDS = 2
"""How long connecting, or waiting for a lock, may take."""


@dataclass(frozen=True)
class TimeLimited:
    """An executor whose calls end within `seconds`. The server ends them too, so none piles up."""

    pool: Pool
    seconds: float

    def call(self, call: Call) -> Op[str | None]:
        limits = (
            f"select pg_catalog.set_config('statement_timeout', '{self.seconds * 1000:.0f}', true),"
            f" pg_catalog.set_config('lock_timeout', '{PROMPT_SECONDS * 900}', true)"
        )
        connection = yield from self.pool.acquire(PROMPT_SECONDS)
        try:
            statements: list[Call | str] = [BEGIN, limits, call, "commit"]
            return (yield from connection.batch(statements, self.seconds + 0.25))[2]
        except DatabaseUnavailable:
            self.pool.close()  # or each idle connection would have to time out in its turn
            raise
        except IIIError:
            with suppress(DatabaseUnavailable):
                yield from connection.batch(["rollback"], PROMPT_SECONDS)
            raise
        finally:
            self.pool.release(connection)
