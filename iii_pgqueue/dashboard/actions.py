"""What the buttons do. Each says what came of it, which may be nothing."""

from __future__ import annotations

import json
from typing import Literal

from werkzeug.exceptions import NotFound

from iii_pgqueue import codec
from iii_pgqueue.dashboard.notices import Outcome
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db import bulk, jobs, queues, receipts, schedules, steps, topics
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import run


def switch(context: RequestContext, action: Literal["pause", "resume"]) -> Outcome:
    queue = context.required("queue")
    changed = run(queues.set_paused(context.pool, queue, action == "pause", context.actor))
    return Outcome(action if changed else f"no-{action}")


def resolve(context: RequestContext, action: Literal["redrive", "discard"]) -> Outcome:
    wanted = context.filter(acting=True)
    if all(value is None for value in wanted.values()):
        raise InvalidInput(f"say which dead letters to {action}")
    count = run(jobs.resolve_dead(context.pool, action, actor=context.actor, **wanted))
    # Without `until`, what is left may instead have died just now.
    if action == "redrive" and wanted["until"] and context.reports.dead_count(wanted)[0]:
        return Outcome("redrive-some", count) if count else Outcome("redrive-final")
    return Outcome(action, count) if count else Outcome(f"no-{action}")


def cancel(context: RequestContext) -> Outcome:
    context.expect("id", "running", filled=True)
    receipt, even_running = context.receipt("id"), context.text("running") == "1"
    if receipt is None:
        raise InvalidInput("say which job to cancel")
    done = run(jobs.cancel(context.pool, receipt, even_running, context.actor))
    details = context.reports.details(receipt, 1)
    status = details and details["job"]["status"]
    if done:
        return Outcome("stop") if status == "running" else Outcome("cancel", 1)
    if status is None:
        raise NotFound(f"There is no job {receipt}. A finished one may have expired.")
    if status == "running" and even_running:
        return Outcome("late-stopping")
    known = status in ("completed", "dead", "cancelled", "running")
    return Outcome(f"late-{status if known else 'changed'}")


def cancel_matching(context: RequestContext) -> Outcome:
    wanted = context.filter(acting=True)
    context.required("enqueued_until")  # which only the question's button has
    count = run(bulk.cancel(context.pool, wanted, wanted["status"] == "running", context.actor))
    return Outcome("cancel", count) if count else Outcome("no-cancel")


def erase(context: RequestContext) -> Outcome:
    count = run(bulk.erase(context.pool, context.filter(acting=True), context.actor))
    return Outcome("erase", count) if count else Outcome("no-erase")


def delete_queue(context: RequestContext) -> Outcome:
    run(queues.delete(context.pool, context.required("queue"), context.actor))
    return Outcome("delete")


def signal(context: RequestContext) -> Outcome:
    receipt, name = receipts.parse(context.required("id")), context.required("name")
    try:
        value = json.loads(context.request.form.get("data", "").strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"the signal was not sent, since its data is not JSON: {error}"
        ) from None
    wait = receipt, name, context.number("occurrence") or 1
    data = codec.encode(value, "the signal's data")
    return Outcome(f"signal-{run(steps.answer_wait(context.pool, *wait, data, context.actor))}")


def switch_schedule(context: RequestContext, action: Literal["pause", "resume"]) -> Outcome:
    name = context.required("name")
    changed = run(schedules.set_paused(context.pool, name, action == "pause", context.actor))
    return Outcome(f"{action}-schedule" if changed else f"no-{action}-schedule")


def run_schedule(context: RequestContext) -> Outcome:
    made = run(schedules.run_now(context.pool, context.required("name"), context.actor))
    return Outcome("run", made=made.receipt)


def subscription(context: RequestContext, action: Literal["subscribe", "unsubscribe"]) -> Outcome:
    which = context.required("topic"), context.required("function_id")
    changed = run(topics.set_subscribed(context.pool, *which, action == "subscribe", context.actor))
    return Outcome(action if changed else f"no-{action}")
