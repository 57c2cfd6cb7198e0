"""`iii.erase`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast
from uuid import UUID

from iii_pgqueue import codec
from iii_pgqueue.client.router import Router
from iii_pgqueue.db import bulk, receipts
from iii_pgqueue.db.jobs import Filter
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import Op


def erase(router: Router, connection: object, **conditions: Any) -> Op[int]:
    """A condition that was not given is `...`, so that a variable that is None widens nothing."""
    wanted: dict[str, Any] = {}
    for key, value in conditions.items():
        if value is None:
            raise InvalidInput(f"{key} is None; leave it out to erase whatever it is")
        if value is ...:
            continue
        if key == "receipts":
            several = isinstance(value, Iterable) and not isinstance(value, str | UUID)
            wanted["ids"] = [receipts.parse(each) for each in (value if several else [value])]
        else:
            wanted[key] = value if key in ("payload", "metadata") else codec.name(value, key)
    return bulk.erase(router.target(connection), cast(Filter, wanted), caller=router.job_id())
