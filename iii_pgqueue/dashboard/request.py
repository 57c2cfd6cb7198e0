"""One request: what it asks for, what it may read, and the links that its page has."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, ParamSpec, TypeVar
from urllib.parse import parse_qsl, urlencode

from werkzeug import Request

from iii_pgqueue import codec
from iii_pgqueue.db import receipts
from iii_pgqueue.db.jobs import STATUSES, Filter, payload_filter, text_filter
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.db.time_limit import TimeLimited
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.cache import Cache
from iii_pgqueue.operations.wording import quoted

P = ParamSpec("P")
T = TypeVar("T")

FILTERS = {
    "q": "Search",
    "id": "Job",
    "queue": "Queue",
    "status": "Status",
    "function": "Function contains",
    "function_id": "Function",
    "group": "Group",
    "parent": "Parent",
    "payload": "Payload contains",
    "metadata": "Metadata contains",
    "error": "Error contains",
    "cause": "Kind of error",
    "until": "Ended by",
    "enqueued_until": "Enqueued by",
}
"""The parameters that choose jobs, and what a person calls them."""

_NOT_THE_PAGES_OWN = ("back", "done", "jobs", "made")
_READ_SECONDS = 12
_PAGE_PATH = re.compile(r"([a-z]+(/[-a-z0-9]+)?)?")


@dataclass
class RequestContext:
    request: Request
    root: str
    """The dashboard's own path, ending in a slash."""
    path: str
    actor: str
    find_pool: Callable[[], Pool]
    cache: Cache
    now: float = field(default_factory=time.time)
    as_of: float = field(default_factory=time.time)
    """When the oldest figure on the page was read."""

    @cached_property
    def pool(self) -> Pool:
        return self.find_pool()

    @cached_property
    def reader(self) -> TimeLimited:
        return TimeLimited(self.pool, _READ_SECONDS)

    @property
    def reports(self) -> Reports:
        return Reports(self.reader)

    def read(self, report: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A page that refreshes itself shares readings. One that a person asked for is current."""
        key = (self.pool.url, report.__qualname__, repr((args, kwargs)))
        fresh = "III-Refresh" not in self.request.headers
        value, age = self.cache.get(key, lambda: report(*args, **kwargs), fresh)
        self.as_of = min(self.as_of, time.time() - age)
        return value

    @cached_property
    def args(self) -> dict[str, str]:
        """What the address asks for. A form sends its empty fields too, which ask for nothing."""
        return {k: v for k, v in self.request.args.items() if v and k not in _NOT_THE_PAGES_OWN}

    def url(self, path: str = "", /, **query: Any) -> str:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        return self.root + path + (given and f"?{given}")

    @property
    def here(self) -> str:
        """This page with its filter, for an action to come `back` to."""
        return self.url(self.path, **self.args).removeprefix(self.root)

    def back(self, otherwise: str = "", /, **notice: Any) -> str:
        """The page whose button was pressed."""
        path, _, query = self.request.args.get("back", otherwise).partition("?")
        if not _PAGE_PATH.fullmatch(path):
            raise InvalidInput("back must be a page of this dashboard")
        return self.url(path, **dict(parse_qsl(query)) | notice)

    def text(self, name: str) -> str | None:
        value = self.args.get(name)
        return codec.name(value, name) if value else None

    def required(self, name: str) -> str:
        return codec.name(self.args.get(name, ""), name)

    def receipt(self, name: str) -> str | None:
        value = self.args.get(name)
        return receipts.parse(value) if value else None

    def number(self, name: str) -> int | None:
        value = self.text(name)
        if value is not None and not (value.isdecimal() and len(value) < 18):
            raise InvalidInput(f"{name} must be a whole number")
        return None if value is None else int(value)

    def moment(self, name: str) -> str | None:
        value = self.text(name)
        try:
            return value and datetime.fromisoformat(value).isoformat()
        except ValueError:
            raise InvalidInput(f"{name} must be a time") from None

    def expect(self, *names: str, filled: bool = False) -> None:
        """Refuse a parameter that would be ignored, since a filter would then match too much."""
        for name, values in self.request.args.lists():
            if name in _NOT_THE_PAGES_OWN:
                continue
            if name not in names:
                raise InvalidInput(f"there is no filter {quoted(name)}")
            if len(values) > 1:
                raise InvalidInput(f"the filter {quoted(name)} is given twice")
            if filled and not values[0].strip():
                raise InvalidInput(f"the filter {quoted(name)} is empty")

    def filter(self, *others: str, acting: bool = False) -> Filter:
        """The jobs that the address chooses. It may have `others` too."""
        self.expect(*FILTERS, *others, filled=acting)
        receipt, status = self.receipt("id"), self.text("status")
        if status not in (None, *STATUSES):
            raise InvalidInput(f"the status must be one of {', '.join(STATUSES)}")
        metadata = self.args.get("metadata")
        words, payload = self.args.get("q", "").strip(), self.args.get("payload")
        if words.startswith('{"') and payload is None:
            words, payload = "", words
        return {
            "ids": [receipt] if receipt else None,
            "text": text_filter(words) if words else None,
            "queue": self.text("queue"),
            "function": (self.text("function") or "").strip() or None,
            "function_id": self.text("function_id"),
            "status": status,
            "group": self.text("group"),
            "parent": self.receipt("parent"),
            "payload": payload_filter(payload) if payload else None,
            "metadata": payload_filter(metadata) if metadata else None,
            "error": self.text("error"),
            "cause": self.text("cause"),
            "until": self.moment("until"),
            "enqueued_until": self.moment("enqueued_until"),
        }
