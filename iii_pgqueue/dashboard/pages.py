"""The pages. Each returns what the template of the same name shows."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

from werkzeug.exceptions import NotFound, abort
from werkzeug.utils import redirect

from iii_pgqueue import receipts
from iii_pgqueue.admin.explain import job_reasons, queue_troubles
from iii_pgqueue.admin.wording import quoted
from iii_pgqueue.cron import Cron
from iii_pgqueue.dashboard.charts import MINUTES, charts
from iii_pgqueue.dashboard.visit import Visit
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.store.jobs import STATUSES
from iii_pgqueue.store.reports import GROUPED_DEAD_LETTERS, Row

Context: TypeAlias = dict[str, Any]

_PAGE = 50
_WIDTH = 160
_PATIENCE_SECONDS = 0.3


def queues(visit: Visit) -> Context:
    rows = visit.read(visit.reports.queues)
    return _overview(visit, rows, None)


def queue(visit: Visit) -> Context:
    name = visit.text("queue") or ""
    rows = [row for row in visit.read(visit.reports.queues) if row["queue"] == name]
    if not rows:
        raise NotFound(f"There is no queue {quoted(name)}.")
    return _overview(visit, rows, name) | {"queue": rows[0]}


def _overview(visit: Visit, rows: list[Row], only: str | None) -> Context:
    return {
        "queues": rows,
        "troubles": [(row["queue"], *each) for row in rows for each in queue_troubles(row).items()],
        "charts": charts(visit.read(visit.reports.history, MINUTES, only)),
    }


def jobs(visit: Visit) -> Context:
    if receipt := visit.receipt("id"):
        abort(redirect(visit.url(f"jobs/{receipt}")))
    wanted, before = visit.filter(), visit.receipt("before")
    search = visit.reports.search
    page = visit.read(search, wanted, _PAGE, before, width=_WIDTH, patience=_PATIENCE_SECONDS)
    return {"page": page, "statuses": STATUSES, "cut_short": page.next and len(page.jobs) < _PAGE}


def job(visit: Visit, receipt: str) -> Context:
    story = visit.read(visit.reports.story, receipts.parse(receipt))
    if story is None:
        raise NotFound(f"There is no job {receipt}. A finished one may have expired.")
    return story | {"reasons": job_reasons(story)}


def dead(visit: Visit) -> Context:
    groups = visit.read(visit.reports.dead_groups, visit.filter())
    total = sum(group["jobs"] for group in groups)
    return {"groups": groups, "total": total, "partial": total == GROUPED_DEAD_LETTERS}


def confirm(visit: Visit, action: str) -> Context:
    count, wanted = visit.reports.dead_count(visit.filter())
    return {"action": action, "count": count, "until": wanted["until"]}


def workers(visit: Visit) -> Context:
    return {"workers": visit.read(visit.reports.workers)}


def schedules(visit: Visit) -> Context:
    rows = visit.read(visit.reports.schedules)
    return {"schedules": [row | {"next_tick": _next_tick(row)} for row in rows]}


def _next_tick(schedule: Row) -> str | None:
    """The row doesn't say whose dialect its expression is in, so the two must agree."""
    ticks = set()
    for dialect in Cron, Cron.from_iii:
        with suppress(InvalidInput):
            ticks.add(dialect(schedule["cron"], schedule["timezone"]).after(datetime.now(UTC)))
    tick = ticks.pop() if schedule["active"] and len(ticks) == 1 else None
    return tick.isoformat() if tick else None


def audit(visit: Visit) -> Context:
    entries = visit.read(visit.reports.audit, _PAGE + 1, visit.number("before"))
    return {"entries": entries[:_PAGE], "more": len(entries) > _PAGE}
