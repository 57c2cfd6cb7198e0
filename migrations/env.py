"""Alembic's command line, for writing revisions. To install the schema, run `iii-pg migrate`.

A revision is handed its `op`. The global `alembic.op` belongs to whichever migration is already
running, which may be that of an application that is installing our schema.
"""

import psycopg
from alembic import context
from alembic.operations import Operations
from sqlalchemy import NullPool, create_engine

from iii_pgqueue.config import resolve_database_url
from iii_pgqueue.db.install import PREPARE

if context.is_offline_mode():
    raise SystemExit("Use `iii-pg migrate --sql`, which includes the functions and views.")

engine = create_engine(
    "postgresql+psycopg://",
    creator=lambda: psycopg.connect(resolve_database_url()),
    poolclass=NullPool,
)
with engine.begin() as connection:
    connection.exec_driver_sql(PREPARE)
    context.configure(connection, version_table_schema="iii")
    context.run_migrations(op=Operations(context.get_context()))
