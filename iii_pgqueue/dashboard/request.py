"""One request: what it asks for, what it may read, and the links that its page has."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ParamSpec, TypeVar
from urllib.parse import urlencode

from werkzeug import Request

from iii_pgqueue import codec
from iii_pgqueue.db import receipts
from iii_pgqueue.db.jobs import STATUSES, Filter, payload_filter
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.cache import Cache

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class RequestContext:
    request: Request
    root: str
    """The dashboard's own path, ending in a slash."""
    actor: str
    pool: Pool
    cache: Cache
    as_of: float = 0
    """When the oldest figure on the page was read."""

    @property
    def reports(self) -> Reports:
        return Reports(self.pool)

    def read(self, report: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A page that refreshes itself shares readings. One that a person asked for is current."""
        key = (self.pool.url, report.__name__, repr((args, kwargs)))
        fresh = "III-Refresh" not in self.request.headers
        value, age = self.cache.get(key, lambda: report(*args, **kwargs), fresh)
        self.as_of = min(self.as_of or time.time(), time.time() - age)
        return value

    def url(self, path: str = "", /, **query: Any) -> str:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        return self.root + path + (given and f"?{given}")

    def text(self, name: str) -> str | None:
        value = self.request.args.get(name)
        return codec.name(value, name) if value else None

    def receipt(self, name: str) -> str | None:
        value = self.request.args.get(name)
        return receipts.parse(value) if value else None

    def number(self, name: str) -> int | None:
        value = self.text(name)
        if value is not None and not (value.isdecimal() and len(value) < 19):
            raise InvalidInput(f"{name} must be a whole number")
        return None if value is None else int(value)

    def filter(self) -> Filter:
        args, receipt = self.request.args, self.receipt("id")
        status, until = self.text("status"), self.text("until")
        if status not in (None, *STATUSES):
            raise InvalidInput(f"status must be one of {', '.join(STATUSES)}")
        try:
            until = until and datetime.fromisoformat(until).isoformat()
        except ValueError:
            raise InvalidInput("until must be a time") from None
        return {
            "ids": [receipt] if receipt else None,
            "queue": self.text("queue"),
            "function_id": self.text("function_id"),
            "status": status,
            "group": self.text("group"),
            "parent": self.receipt("parent"),
            "payload": payload_filter(args["payload"]) if args.get("payload") else None,
            "error": self.text("error"),
            "cause": args.get("cause"),
            "until": until,
        }
