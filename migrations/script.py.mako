"""${message}"""

from alembic.operations import Operations

revision = ${repr(up_revision)}
down_revision = ${repr(down_revision)}


def upgrade(op: Operations) -> None:
    # Tables, types and indexes only: functions and views are in iii_pgqueue/store/sql.
    # This is rendered to SQL before it runs, so it can't read the database from Python.
    ${upgrades if upgrades else "pass"}
