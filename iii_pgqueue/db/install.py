"""This release's schema as SQL text, so that `migrate` runs just what `migrate --sql` prints."""

from __future__ import annotations

import io
import re
from functools import cache
from pathlib import Path

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import Script, ScriptDirectory

from iii_pgqueue.db import schema
from iii_pgqueue.errors import NewerSchema

_HERE = Path(__file__).resolve().parent
_PACKAGE = _HERE.parent
# In `sql/`, each statement starts at the margin with one of these words.
_STATEMENT = re.compile(r"^(?=(?:create|comment|do) )", re.MULTILINE)
_DEFINES = re.compile(r"create or replace (function|procedure|view) iii\.(\w+)")

CITUS_SETTINGS = {"citus.enable_ddl_propagation": "off", "citus.propagate_set_commands": "none"}
"""The schema stays on a Citus coordinator. And to pass on a SET LOCAL, Citus would send its nodes
the whole script around it. Without Citus these do nothing."""
STAY_ON_COORDINATOR = "".join(
    f"select pg_catalog.set_config('{name}', '{value}', true);\n"
    for name, value in CITUS_SETTINGS.items()
)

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
        raise NewerSchema(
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


def upgrade_sql(current: str | None, wait_seconds: float) -> str:
    """Everything that brings the schema from revision `current` to this release's."""
    locks = _template("upgrade.sql", protocol=schema.PROTOCOL, wait_seconds=float(wait_seconds))
    return "\n".join(
        [
            _expect_sql(current),
            locks,
            revisions_sql(current),
            # Unchecked bodies may call functions that a later file defines.
            "set local check_function_bodies = off;",
            _template("install.sql", definitions=_definitions_array()),
            _template("grants.sql"),
            f"comment on table iii.alembic_version is '{schema.stamp()}';\n",
        ]
    )


def _expect_sql(current: str | None) -> str:
    """A printed script may be run on any database, so it checks which one it has met."""
    return f"""\
do $$
declare
    installed text := '';
begin
    if exists (select from pg_catalog.pg_tables
               where schemaname = 'iii' and tablename = 'alembic_version') then
        installed := coalesce(({schema.INSTALLED}), '');
    end if;
    if substring(installed from ' routines ([0-9]+) ')::integer > {schema.ROUTINES_VERSION} then
        raise exception 'the database has the routines of a newer release';
    elsif split_part(installed, ' ', 1) <> '{current or ""}' then
        raise exception 'the database is at revision %, and this script starts from %; %',
            coalesce(nullif(split_part(installed, ' ', 1), ''), 'none'), '{current or "none"}',
            'name the right one with --from';
    end if;
end $$;
"""


def _definitions_array() -> str:
    rows = []
    for statement in _STATEMENT.split(schema.definitions())[1:]:
        defined = _DEFINES.match(statement)
        kind, name = defined.groups() if defined else ("other", "")
        rows.append(f"['{kind}', '{name}', $iii$\n{statement}$iii$]")
    return "array[\n" + ",\n".join(rows) + "]"


def _template(name: str, **values: object) -> str:
    return (_HERE / name).read_text(encoding="utf-8").format(**values)


@cache
def _scripts() -> ScriptDirectory:
    # Inside the package in a wheel, beside it in a checkout.
    shipped = _PACKAGE / "migrations"
    return ScriptDirectory(shipped if shipped.is_dir() else _PACKAGE.parent / "migrations")
