"""Everything that operators read: one set of queries for the CLI, the dashboard and the metrics.

Rows are as search.sql and the report*.sql files build them. Times are ISO 8601 text, and the
`USER_VALUES` are JSON text that is never parsed.
"""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple, TypeAlias, Unpack

from iii_pgqueue import codec
from iii_pgqueue.db import schedules, topics
from iii_pgqueue.db.call import Call, Executor, ask
from iii_pgqueue.db.jobs import Filter, encode_filter
from iii_pgqueue.sync_async import run

Row: TypeAlias = dict[str, Any]

USER_VALUES = frozenset({"payload", "result", "metadata", "progress", "value"})

_FIRST_STRETCH = 1_000
_LONGEST_STRETCH = 50_000
_STRETCH_SECONDS = 0.15


class Page(NamedTuple):
    jobs: list[Row]
    next: str | None
    """The `before` of the next page, unless every job has been looked at."""


class Reports:
    def __init__(self, target: Executor) -> None:
        self._target = target

    def queues(self) -> list[Row]:
        """Exact, and so a scan of the unfinished jobs."""
        return list(self._ask("_report_queues") or ())

    def groups(self, queue: str | None = None, count: int = 10) -> dict[str, Row]:
        """The largest and the most limited groups, by queue. It is a scan of the unfinished jobs.

        Each queue that has groups has the totals `groups` and `limited_groups`, and the lists
        `largest` and `limited`, whose entries are rows of `iii.group_stats`. A limited group has
        due jobs that a limit holds back.
        """
        return dict(self._ask("_report_groups", queue, count))

    def failures(self) -> list[Row]:
        """The queues whose jobs have lately failed, worst first."""
        return list(self._ask("_report_failures"))

    def running(self, each: int) -> list[Row]:
        """The jobs that each worker has held longest."""
        return list(self._ask("_report_running", each))

    def workers(self) -> list[Row]:
        return list(self._ask("_report_workers"))

    def processes(self, supervisor: str) -> int:
        return int(self._ask("_report_processes", supervisor))

    def schedules(self, limit: int, **wanted: Unpack[schedules.Filter]) -> list[Row]:
        return run(schedules.page(self._target, limit, width=0, **wanted))

    def subscriptions(self) -> list[Row]:
        return run(topics.listing(self._target))

    def history(self, period: str, queue: str | None = None) -> Row:
        """The last `hour`, `day` or `week`: its `total`, its `points` and a queue's `functions`."""
        return dict(self._ask("_report_history", period, queue))

    def totals(self) -> Row:
        """Each function's `totals`, with histograms in milliseconds; each queue's last `minute`."""
        return dict(self._ask("_report_totals"))

    def audit(self, limit: int, **wanted: str | int | None) -> Row:
        """`wanted` may have `actor`, `action`, `queue`, `job`, and a page's `next` as `before`."""
        given = {key: value for key, value in wanted.items() if value is not None}
        return dict(self._ask("_report_audit", codec.dumps(given), limit))

    def basics(self) -> Row:
        return dict(self._ask("_report_basics"))

    def server(self) -> Row:
        return dict(self._ask("_report_server"))

    def search(
        self,
        wanted: Filter,
        limit: int,
        before: str | None = None,
        *,
        width: int | None = None,
        seconds: float = math.inf,
    ) -> Page:
        """Newest first. After `seconds` seconds it returns what it has, and where to go on."""
        deadline = time.monotonic() + seconds
        encoded, stretch = encode_filter(wanted), _FIRST_STRETCH
        jobs: list[Row] = []
        while True:
            began = time.monotonic()
            found = self._ask("_search", encoded, before, limit - len(jobs), width, stretch)
            jobs += found["jobs"]
            before, now = found["next"], time.monotonic()
            if before is None or len(jobs) == limit or now >= deadline:
                return Page(jobs, before)
            # Payloads may be tiny or huge, so the pace so far decides how many to read next.
            growth = min(_STRETCH_SECONDS / max(now - began, 1e-6), 8)
            stretch = min(max(int(stretch * growth), 100), _LONGEST_STRETCH)

    def details(self, receipt: str, width: int | None = None) -> Row | None:
        details: Row | None = self._ask("_job_details", receipt, width)
        return details

    def value(self, receipt: str, name: str) -> str | None:
        """A job's payload, result, metadata or progress, as JSON text."""
        return run(self._target.call(Call("_job_value", receipt, name)))

    def dead_groups(self, wanted: Filter, limit: int) -> Row:
        """How many `jobs` and `kinds` of error match, and the commonest `groups`."""
        return dict(self._ask("_dead_groups", encode_filter(wanted), limit))

    def dead_count(self, wanted: Filter) -> tuple[int, Filter]:
        """How many dead letters match, and a filter that leaves out any that die later."""
        count, last = self._ask("_dead_count", encode_filter(wanted))
        return count, {**wanted, "until": last or "-infinity"}

    def scopes(self) -> list[str]:
        return list(self._ask("_state_scopes"))

    def state(self, scope: str, key: str) -> Row | None:
        return next(iter(self._ask("_state_page", scope, key, None, 1, None)), None)

    def state_page(self, scope: str, limit: int, after: str | None, width: int | None) -> list[Row]:
        return list(self._ask("_state_page", scope, None, after, limit, width))

    def _ask(self, routine: str, *arguments: str | int | None) -> Any:
        return run(ask(self._target, routine, *arguments))
