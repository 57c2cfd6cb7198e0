"""The pages. Each returns what the template of the same name shows."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

from werkzeug.exceptions import NotFound, abort
from werkzeug.utils import redirect

from iii_pgqueue.cron import Cron
from iii_pgqueue.dashboard.charts import MINUTES, charts
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db import receipts
from iii_pgqueue.db.jobs import STATUSES
from iii_pgqueue.db.reports import Row
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.explain import job_reasons, queue_troubles
from iii_pgqueue.operations.wording import quoted

Context: TypeAlias = dict[str, Any]

_PAGE = 50
_WIDTH = 160
_SEARCH_SECONDS = 0.3


def queues(context: RequestContext) -> Context:
    rows = context.read(context.reports.queues)
    return _overview(context, rows, None)


def queue(context: RequestContext) -> Context:
    name = context.text("queue") or ""
    rows = [row for row in context.read(context.reports.queues) if row["queue"] == name]
    if not rows:
        raise NotFound(f"There is no queue {quoted(name)}.")
    return _overview(context, rows, name) | {"queue": rows[0]}


def _overview(context: RequestContext, rows: list[Row], only: str | None) -> Context:
    return {
        "queues": rows,
        "troubles": [(row["queue"], *each) for row in rows for each in queue_troubles(row).items()],
        "charts": charts(context.read(context.reports.history, MINUTES, only)),
    }


def jobs(context: RequestContext) -> Context:
    if receipt := context.receipt("id"):
        abort(redirect(context.url(f"jobs/{receipt}")))
    wanted, before = context.filter(), context.receipt("before")
    search = context.reports.search
    page = context.read(search, wanted, _PAGE, before, width=_WIDTH, seconds=_SEARCH_SECONDS)
    return {"page": page, "statuses": STATUSES, "cut_short": page.next and len(page.jobs) < _PAGE}


def job(context: RequestContext, receipt: str) -> Context:
    details = context.read(context.reports.details, receipts.parse(receipt))
    if details is None:
        raise NotFound(f"There is no job {receipt}. A finished one may have expired.")
    return details | {"reasons": job_reasons(details), "children": details["children"]["jobs"]}


def dead(context: RequestContext) -> Context:
    found = context.read(context.reports.dead_groups, context.filter(), 100)
    return {"groups": found["groups"], "total": found["jobs"]}


def confirm(context: RequestContext, action: str) -> Context:
    count, wanted = context.reports.dead_count(context.filter())
    return {"action": action, "count": count, "until": wanted["until"]}


def workers(context: RequestContext) -> Context:
    return {"workers": context.read(context.reports.workers)}


def schedules(context: RequestContext) -> Context:
    rows = context.read(context.reports.schedules)
    return {"schedules": [row | {"next_tick": _next_tick(row)} for row in rows]}


def _next_tick(schedule: Row) -> str | None:
    """The row doesn't say whose dialect its expression is in, so the two must agree."""
    ticks = set()
    for dialect in Cron, Cron.from_iii:
        with suppress(InvalidInput):
            ticks.add(dialect(schedule["cron"], schedule["timezone"]).after(datetime.now(UTC)))
    tick = ticks.pop() if schedule["active"] and len(ticks) == 1 else None
    return tick.isoformat() if tick else None


def audit(context: RequestContext) -> Context:
    return context.read(context.reports.audit, _PAGE, before=context.number("before"))
