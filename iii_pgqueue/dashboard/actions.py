"""What the buttons do. Each returns the page to show next."""

from __future__ import annotations

from typing import Literal

from iii_pgqueue.admin.wording import counted
from iii_pgqueue.dashboard.visit import Visit
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.steps import run
from iii_pgqueue.store import jobs

# A URL carries only the key, so that a link can't put words on the page.
_NOTICES = {
    "pause": "The queue is paused. Jobs that are running will finish.",
    "resume": "The queue is resumed.",
    "redrive": "Redrove {}.",
    "discard": "Discarded {}.",
    "cancel": "Cancelled {}.",
}


def notice(visit: Visit) -> str | None:
    words = _NOTICES.get(visit.request.args.get("done", ""))
    return words and words.format(counted(visit.request.args.get("count", 0, int), "job"))


def switch(visit: Visit, action: Literal["pause", "resume"]) -> str:
    queue = visit.text("queue") or ""
    run(jobs.set_paused(visit.pool, queue, action == "pause", visit.actor))
    if visit.text("from") == "queue":
        return visit.url("queue", queue=queue, done=action)
    return visit.url(done=action)


def resolve(visit: Visit, action: Literal["redrive", "discard"]) -> str:
    wanted = visit.filter()
    if all(value is None for value in wanted.values()):
        raise InvalidInput(f"say which dead letters to {action}")
    count = run(jobs.resolve_dead(visit.pool, action, actor=visit.actor, **wanted))
    page = f"jobs/{wanted['ids'][0]}" if wanted["ids"] else "dead"
    return visit.url(page, done=action, count=count)


def cancel(visit: Visit) -> str:
    receipt = visit.receipt("id")
    if receipt is None:
        raise InvalidInput("say which job to cancel")
    done = run(jobs.cancel(visit.pool, receipt, bool(visit.text("running")), visit.actor))
    return visit.url(f"jobs/{receipt}", done="cancel", count=int(done))
