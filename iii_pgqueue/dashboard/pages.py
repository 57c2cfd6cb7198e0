"""The pages. Each returns what the template of the same name shows."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

from werkzeug import Response
from werkzeug.exceptions import NotFound, abort
from werkzeug.utils import redirect

from iii_pgqueue.dashboard.charts import PERIODS, charts
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db import receipts
from iii_pgqueue.db.reports import Row
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.explain import job_reasons, queue_troubles, worker_troubles
from iii_pgqueue.operations.failures import failure_rate, is_failing, shared_starts, told_apart
from iii_pgqueue.operations.wording import quoted
from iii_pgqueue.operations.workflows import current_wait

Context: TypeAlias = dict[str, Any]

LIVE = ("scheduled", "queued", "running", "retrying", "suspended")

_PAGE = 50
_INLINE_GROUPS_UP_TO = 100_000
_CELL_WIDTH = 300
_VALUE_WIDTH = 100_000
_SEARCH_SECONDS = 0.4
_KINDS_OF_ERROR = 100
_JOBS_OF_A_WORKER = 20
_SHORT_RECEIPT = re.compile(r"…?[-0-9a-fA-F]{8,31}")


def queues(context: RequestContext) -> Context:
    return _overview(context, context.read(context.reports.queues), None)


def queue(context: RequestContext) -> Context:
    name = context.text("queue") or ""
    rows = [row for row in context.read(context.reports.queues) if row["queue"] == name]
    if not rows:
        raise NotFound(f"There is no queue {quoted(name)}.")
    (row,) = rows
    grouped = row["settings"]["type"] == "fifo" or row["settings"]["message_group_field"]
    # Counting groups is a second pass over the jobs, so a long queue's have a page of their own.
    short = sum(row[status] for status in LIVE) <= _INLINE_GROUPS_UP_TO
    found = context.read(context.reports.groups, name, 10) if grouped and short else {}
    extras = {"queue": row, "grouped": grouped, "groups": found.get(name)}
    return _overview(context, rows, name) | extras


def groups(context: RequestContext) -> Context:
    name = context.required("queue")
    return {"name": name, "groups": context.read(context.reports.groups, name, _PAGE).get(name)}


def _overview(context: RequestContext, rows: list[Row], only: str | None) -> Context:
    failures = {
        each["queue"]: each
        | {
            "failing": is_failing(each),
            "rate": failure_rate(each),
            "error": told_apart([each["error"] or ""], _CELL_WIDTH)[0],
        }
        for each in context.read(context.reports.failures)
        if only in (None, each["queue"])
    }
    failing = [name for name, each in failures.items() if each["failing"]]
    troubles = {row["queue"]: queue_troubles(row) for row in rows}
    return {
        "queues": sorted(rows, key=lambda row: row["queue"] not in failing),
        "failures": failures,
        "troubles": {name: list(words.values()) for name, words in troubles.items() if words},
    } | _charts(context, only)


def _charts(context: RequestContext, queue: str | None) -> Context:
    period = context.text("period") or "hour"
    if period not in PERIODS:
        raise InvalidInput("the period must be hour, day or week")
    history = context.read(context.reports.history, period, queue)
    shown = {"history": history, "charts": charts(history, period)}
    return shown | {"period": period, "periods": PERIODS}


def jobs(context: RequestContext) -> Context:
    if _SHORT_RECEIPT.fullmatch(short := context.args.get("id", "").strip()):
        abort(redirect(context.url("jobs", q=short)))
    if receipt := context.receipt("id") or _job_named(context):
        abort(redirect(context.url(f"jobs/{receipt}")))
    wanted, before = context.filter("before"), context.receipt("before")
    search = context.reports.search
    page = context.read(search, wanted, _PAGE, before, width=_CELL_WIDTH, seconds=_SEARCH_SECONDS)
    return {
        "page": page,
        "cut_short": page.next is not None and len(page.jobs) < _PAGE,
        "looked_back_to": page.next and receipts.made_at(page.next).isoformat(),
    }


def _job_named(context: RequestContext) -> str | None:
    """The job whose receipt is the whole search. Any other UUID may be an id in a payload."""
    try:
        receipt = context.receipt("q") if context.args.keys() == {"q"} else None
    except InvalidInput:
        return None
    return receipt if receipt and context.reports.value(receipt, "payload") else None


def job(context: RequestContext, receipt: str) -> Context:
    if _SHORT_RECEIPT.fullmatch(receipt):
        abort(redirect(context.url("jobs", q=receipt)))
    details = context.read(context.reports.details, receipts.parse(receipt), _VALUE_WIDTH)
    if details is None:
        raise NotFound(f"There is no job {receipt}. A finished one may have expired.")
    extras = {"reasons": job_reasons(details), "wait": current_wait(details)}
    return details | extras | {"width": _VALUE_WIDTH}


def value(context: RequestContext, receipt: str, name: str) -> Context:
    """One of a job's values by itself, however large."""
    text = context.reports.value(receipts.parse(receipt), name)
    if text is None:
        raise NotFound(f"Job {receipt} has no {name}.")
    abort(Response(text, mimetype="application/json"))


def dead(context: RequestContext) -> Context:
    found = context.read(context.reports.dead_groups, context.filter(), _KINDS_OF_ERROR)
    texts = told_apart([group["error"] or "" for group in found["groups"]], _CELL_WIDTH)
    groups = [
        group | {"shared": text[:length], "own": text[length:]}
        for group, text, length in zip(found["groups"], texts, shared_starts(texts), strict=True)
    ]
    return found | {"groups": groups}


def workers(context: RequestContext) -> Context:
    rows = context.read(context.reports.workers)
    jobs: dict[int, list[Row]] = {row["id"]: [] for row in rows}
    if any(row["claimed"] for row in rows):
        for job in context.read(context.reports.running, _JOBS_OF_A_WORKER):
            jobs.setdefault(job["worker"], []).append(job)
    return {
        "workers": [row | {"jobs": jobs[row["id"]], "said": worker_troubles(row)} for row in rows]
    }


def schedules(context: RequestContext) -> Context:
    context.expect("prefix", "show", "after")
    prefix, after, troubled = context.text("prefix"), context.text("after"), "show" in context.args
    read = context.reports.schedules
    rows = context.read(read, _PAGE + 1, prefix=prefix, after=after, troubled=troubled)
    return {"schedules": rows[:_PAGE], "more": len(rows) > _PAGE}


def topics(context: RequestContext) -> Context:
    return {"subscriptions": context.read(context.reports.subscriptions)}


def audit(context: RequestContext) -> Context:
    context.expect("actor", "action", "queue", "job", "before")
    wanted = {name: context.text(name) for name in ("actor", "action", "queue")}
    job, before = context.receipt("job"), context.number("before")
    return context.read(context.reports.audit, _PAGE, job=job, before=before, **wanted)
