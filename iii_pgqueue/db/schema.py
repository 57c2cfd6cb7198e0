"""This release's routines and views, and how a database's compare with them."""

from __future__ import annotations

import hashlib
import logging
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from iii_pgqueue.db.connection import Connection
from iii_pgqueue.errors import SchemaError
from iii_pgqueue.sync_async import Op

REVISION = "0002"
"""The last Alembic revision, which made the tables."""
ROUTINES_VERSION = 2
"""Rises with each release that changes `sql/`, so that an older one never undoes that."""
PROTOCOL = 2
"""The version of the calls that workers make. `iii._protocol` says when it must rise."""

INSTALLED = """
    select max(version_num) || ' '
        || coalesce(pg_catalog.obj_description('iii.alembic_version'::regclass, 'pg_class'), '')
    from iii.alembic_version"""

log = logging.getLogger("iii_pgqueue.worker")


class Installed(NamedTuple):
    """What a database has."""

    revision: str | None = None
    routines_version: int = 0
    stamp: str = ""

    @classmethod
    def parse(cls, answer: str | None) -> Installed:
        """`answer` is that of the query `INSTALLED`."""
        revision, _, stamp = (answer or "").partition(" ")
        version = re.match(r"routines (\d+) ", stamp)
        return cls(revision or None, int(version[1]) if version else 0, stamp)


@cache
def definitions() -> str:
    """All of `sql/`. Views come last, since they need the routines that they call to exist."""
    files = (Path(__file__).parent / "sql").glob("*.sql")
    ordered = sorted(files, key=lambda file: (file.name.startswith("views"), file.name))
    return "\n".join(file.read_text(encoding="utf-8") for file in ordered)


def stamp() -> str:
    """What `migrate` writes in the database, to say whose routines it has."""
    checksum = hashlib.sha256(definitions().encode()).hexdigest()
    return f"routines {ROUTINES_VERSION} sha256:{checksum}"


def require(connection: Connection) -> Op[None]:
    """Raise unless a worker can run here.

    A newer schema passes, since old workers run on while a release rolls out. If its protocol
    differs, the database refuses the worker when it joins.
    """
    installed = Installed.parse(*(yield from connection.batch([INSTALLED], 10)))
    if (installed.revision or "") < REVISION or 0 < installed.routines_version < ROUTINES_VERSION:
        raise SchemaError(
            f"the iii schema is too old (revision {installed.revision or 'none'}, routines "
            f"{installed.routines_version}; this release needs {REVISION} and "
            f"{ROUTINES_VERSION}); run `iii-pg migrate`"
        )
    if installed.routines_version <= ROUTINES_VERSION and installed.stamp != stamp():
        log.warning("the SQL routines are those of another release; run `iii-pg migrate`")
