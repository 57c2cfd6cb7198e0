"""The routines and views of this release, and whether a database has them."""

from __future__ import annotations

import hashlib
import logging
from functools import cache
from pathlib import Path

from iii_pgqueue.errors import SchemaError
from iii_pgqueue.steps import Op
from iii_pgqueue.store.link import Link

REVISION = "0001"

_INSTALLED = """
    select max(version_num) || ' '
        || coalesce(pg_catalog.obj_description('iii.alembic_version'::regclass, 'pg_class'), '')
    from iii.alembic_version"""

log = logging.getLogger("iii_pgqueue.worker")


@cache
def definitions() -> str:
    files = sorted((Path(__file__).parent / "sql").glob("*.sql"))
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def checksum() -> str:
    return "sha256:" + hashlib.sha256(definitions().encode()).hexdigest()


def require(link: Link) -> Op[None]:
    """A newer schema is accepted, since old workers run on while a release rolls out."""
    (installed,) = yield from link.batch([_INSTALLED], 10)
    revision, _, stored = (installed or "").partition(" ")
    if revision < REVISION:
        raise SchemaError(
            f"the iii schema is too old (revision {revision or 'none'}; this release needs "
            f"{REVISION}); run `iii-pg migrate`"
        )
    if revision == REVISION and stored != checksum():
        log.warning("the SQL routines are those of another release; run `iii-pg migrate`")
