"""What the buttons do. Each returns the page to show next."""

from __future__ import annotations

from typing import Literal

from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db import jobs, queues
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.wording import counted
from iii_pgqueue.sync_async import run

# A URL carries only the key, so that a link can't put words on the page.
_NOTICES = {
    "pause": "The queue is paused. Jobs that are running will finish.",
    "resume": "The queue is resumed.",
    "redrive": "Redrove {}.",
    "discard": "Discarded {}.",
    "cancel": "Cancelled {}.",
}


def notice(context: RequestContext) -> str | None:
    words = _NOTICES.get(context.request.args.get("done", ""))
    return words and words.format(counted(context.request.args.get("count", 0, int), "job"))


def switch(context: RequestContext, action: Literal["pause", "resume"]) -> str:
    queue = context.text("queue") or ""
    run(queues.set_paused(context.pool, queue, action == "pause", context.actor))
    if context.text("from") == "queue":
        return context.url("queue", queue=queue, done=action)
    return context.url(done=action)


def resolve(context: RequestContext, action: Literal["redrive", "discard"]) -> str:
    wanted = context.filter()
    if all(value is None for value in wanted.values()):
        raise InvalidInput(f"say which dead letters to {action}")
    count = run(jobs.resolve_dead(context.pool, action, actor=context.actor, **wanted))
    page = f"jobs/{wanted['ids'][0]}" if wanted["ids"] else "dead"
    return context.url(page, done=action, count=count)


def cancel(context: RequestContext) -> str:
    receipt = context.receipt("id")
    if receipt is None:
        raise InvalidInput("say which job to cancel")
    done = run(jobs.cancel(context.pool, receipt, bool(context.text("running")), context.actor))
    return context.url(f"jobs/{receipt}", done="cancel", count=int(done))
