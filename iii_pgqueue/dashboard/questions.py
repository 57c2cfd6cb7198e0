"""The pages that ask before an action on many jobs. Each returns what its template shows.

Each counts the jobs, and gives its button a time past which no job is taken. They may read every
job, so they have no time limit.
"""

from __future__ import annotations

from iii_pgqueue.dashboard.pages import Context
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db import bulk
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.sync_async import run


def confirm_dead(context: RequestContext, action: str) -> Context:
    given, reports = context.filter(acting=True), Reports(context.pool)
    count, wanted = reports.dead_count(given)
    groups = reports.dead_groups(given, 1)["groups"] if given["cause"] else []
    cause = groups[0]["error"] if groups else None
    return {"action": action, "count": count, "until": wanted["until"], "cause": cause}


def confirm_cancel(context: RequestContext) -> Context:
    given = context.filter(acting=True)
    count, wanted = run(bulk.count_to_cancel(context.pool, given, given["status"] == "running"))
    return {"count": count, "until": wanted["enqueued_until"]}


def confirm_erase(context: RequestContext) -> Context:
    given = context.filter()  # its form sends the fields that were left empty
    if not context.args:
        return {"count": None}
    count, wanted = run(bulk.count_to_erase(context.pool, given))
    return {"count": count, "until": wanted["enqueued_until"]}
