"""This release's schema as SQL text, so that `migrate` runs just what `migrate --sql` prints."""

from __future__ import annotations

import io
from functools import cache
from pathlib import Path

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import Script, ScriptDirectory

from iii_pgqueue.errors import SchemaError
from iii_pgqueue.store.schema import checksum, definitions

_PACKAGE = Path(__file__).resolve().parent.parent

# The key is "iii-migr" in ASCII. `create schema if not exists` won't do: it needs the right to
# create schemas even when this one exists.
PREPARE = """\
select pg_catalog.pg_advisory_xact_lock(7595717890367121266);
do $$ begin
    if not exists (select from pg_catalog.pg_namespace where nspname = 'iii') then
        create schema iii;
    end if;
end $$;
"""


def pending(current: str | None) -> list[Script]:
    """The revisions after `current`, oldest first."""
    history = list(_scripts().walk_revisions())[::-1]
    known = [None, *(script.revision for script in history)]
    if current not in known:
        raise SchemaError(
            f"the database is at schema revision {current}, which is newer than this release's "
            f"({known[-1]}); upgrade iii-pgqueue"
        )
    return history[known.index(current) :]


def revisions_sql(current: str | None) -> str:
    """The SQL of the revisions after `current`, with Alembic's record of each."""
    steps = [
        MigrationStep.upgrade_from_script(_scripts().revision_map, s) for s in pending(current)
    ]
    if not steps:
        return ""
    output = io.StringIO()
    # Not `alembic.command`: its global context would replace that of a host's running revision.
    context = MigrationContext.configure(
        dialect_name="postgresql",
        dialect_opts={"paramstyle": "named"},  # or each % would be doubled
        opts={
            "as_sql": True,
            "output_buffer": output,
            "literal_binds": True,
            "transactional_ddl": False,
            "version_table_schema": "iii",
            "starting_rev": current,
            "fn": lambda *_: steps,
        },
    )
    context.run_migrations(op=Operations(context))
    return output.getvalue()


def definitions_sql() -> str:
    """Every function and view, and the record of their checksum."""
    return (
        # Unchecked bodies may call functions that a later file defines.
        "set local check_function_bodies = off;\n\n"
        f"{definitions()}\n"
        f"comment on table iii.alembic_version is '{checksum()}';\n"
    )


@cache
def _scripts() -> ScriptDirectory:
    # Inside the package in a wheel, beside it in a checkout.
    shipped = _PACKAGE / "migrations"
    return ScriptDirectory(shipped if shipped.is_dir() else _PACKAGE.parent / "migrations")
