"""Reading and restoring the settings that a handler changes, such as its role or its tenant.

PostgreSQL can't list a setting with a dot in its name, like `app.tenant`. It can only be asked for
by name, so the names are picked out of the SQL that may set them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import TypeAlias

from psycopg.sql import Identifier, quote

Values: TypeAlias = Mapping[str, str | None]

_SETS = re.compile(
    r"""(?:^|;|\*/|\bbegin\b|\bthen\b)\s*(?:re)?set\s+(?:local\s+|session\s+)?([\w."]+)
      | \bset_config\s*\(\s*(?:'([\w.]+)')?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][\w.]{0,127}")
_SPELLINGS = {"time": "timezone", "schema": "search_path", "names": "client_encoding"}

NAMES_IN_CATALOG = r"""
    select pg_catalog.string_agg(distinct pg_catalog.lower(coalesce(m[1], m[2])), ' ')
    from (select prosrc from pg_catalog.pg_proc
          where oid >= 16384 and pronamespace <> 'iii'::regnamespace
          union all
          select pg_catalog.pg_get_expr(polqual, polrelid) from pg_catalog.pg_policy) code (source),
         pg_catalog.regexp_matches(source, '(?:set_config|current_setting)\s*\(\s*''([\w.]+)'''
             '|\mset\s+(?:local\s+|session\s+)?(\w+\.[\w.]+|search_path|role)\M', 'gi') m"""
"""The names that the application's own functions and policies use, with spaces between."""

TIMEOUTS = ("lock_timeout", "statement_timeout")
HAS_TIMEOUTS = (
    "(pg_catalog.current_setting('lock_timeout') <> '0'"
    " or pg_catalog.current_setting('statement_timeout') <> '0')::text"
)


def names_in(statement: str, parameters: object) -> list[str]:
    """The settings that a statement may change. A few names too many do no harm."""
    # Most statements are sent again and again, and set nothing.
    if len(statement) < 2000 and not _may_set(statement):
        return []
    names = []
    for match in _SETS.finditer(statement):
        if name := match[1] or match[2]:
            names.append(name.replace('"', ""))
        else:  # the name is a parameter
            given = parameters.values() if isinstance(parameters, Mapping) else parameters
            if isinstance(given, Collection):
                names += [each for each in given if isinstance(each, str)]
    return [_SPELLINGS.get(name.lower(), name.lower()) for name in names if _NAME.fullmatch(name)]


@lru_cache(1000)
def _may_set(statement: str) -> bool:
    return _SETS.search(statement) is not None


def read(names: Collection[str]) -> str:
    """A query for a JSON object of their values."""
    return (
        "select pg_catalog.json_object_agg(name, pg_catalog.current_setting(name, true))::text "
        f"from pg_catalog.unnest({quote(list(names))}::text[]) name"
    )


def change(name: str, value: str | None, local: bool = True) -> str:
    """A statement that sets one, or with None resets it.

    Not SET or RESET: to pass those on, Citus sends its nodes the whole script that they are in.
    """
    return f"select pg_catalog.set_config({quote(name)}, {quote(value)}, {local})"


def restore(values: Values, local: bool) -> list[str]:
    """Statements that give settings these values, where they have others.

    The role comes last, since it may lack the right to set the rest.
    """
    names = sorted(values, key=lambda name: name == "role")
    return [_restore_one(name, quote(values[name] or ""), local) for name in names]


def _restore_one(name: str, value: str, local: bool) -> str:
    differs = f"coalesce(pg_catalog.current_setting({quote(name)}, true), '') <> {value}"
    if local and "." in name:
        # Citus passes SET LOCAL on to its nodes, but not set_config. SET would misread a list
        # such as search_path, so it is used only for the application's own settings.
        target = Identifier(*name.split(".")).as_string()
        return "do " + quote(f"begin if {differs} then set local {target} = {value}; end if; end")
    return f"select pg_catalog.set_config({quote(name)}, {value}, {local}) where {differs}"
