"""For an application whose own Alembic revisions install the queue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection

from iii_pgqueue.config import ConfigSource, load_config
from iii_pgqueue.db import migrate
from iii_pgqueue.errors import InvalidInput

__all__ = ["include_name", "upgrade"]


def upgrade(connection: Connection, config: ConfigSource = None) -> None:
    """`iii-pg migrate` in the transaction of `op.get_bind()`. It is safe to repeat."""
    if not isinstance(connection, Connection):
        raise InvalidInput(
            "upgrade needs the live connection that `op.get_bind()` gives; for Alembic's offline "
            "mode, print the SQL with `iii-pg migrate --sql`"
        )
    if connection.dialect.is_async or not connection.dialect.driver.startswith("psycopg"):
        raise InvalidInput(
            "upgrade needs a plain psycopg or psycopg2 connection: give Alembic a "
            "postgresql+psycopg:// URL and a plain engine, or run `iii-pg migrate`"
        )
    migrate.upgrade(connection, load_config(config))


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, str | None]) -> bool:
    """For `context.configure(include_name=...)`, so that autogenerate leaves our schema alone."""
    return (name if type_ == "schema" else parent_names.get("schema_name")) != "iii"
