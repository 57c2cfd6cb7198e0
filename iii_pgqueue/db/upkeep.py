"""Background care of the tables."""

from __future__ import annotations

from iii_pgqueue.db.call import Executor, ask
from iii_pgqueue.sync_async import Op


def purge(target: Executor) -> Op[bool]:
    """Delete one small batch of whatever has expired. Returns whether more may be waiting."""
    return ask(target, "_purge")
