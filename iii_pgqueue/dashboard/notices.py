"""What a page says about the action that led to it."""

from __future__ import annotations

from typing import Literal, NamedTuple
from uuid import UUID

from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.operations.wording import counted


class Outcome(NamedTuple):
    """What an action did. A URL carries only this, so that a link can't put words on the page."""

    done: str
    jobs: int | None = None
    made: str | None = None
    """The receipt of a job that it enqueued."""


class Notice(NamedTuple):
    tone: Literal["done", "undone"]
    words: str
    made: UUID | None = None


_DONE = {
    "pause": "The queue is paused. Jobs that are running will finish.",
    "resume": "The queue is resumed.",
    "redrive": "Redrove {}.",
    "redrive-some": "Redrove {}. The rest can't be, since their parents have gone on without them.",
    "signal-sent": "The signal is sent.",
    "discard": "Discarded {}.",
    "cancel": "Cancelled {}.",
    "erase": "Erased {}.",
    "delete": "The queue is deleted. Remove it from the configuration too, or it will return.",
    "stop": "The job's handler is told to stop. It can no longer commit anything.",
    "pause-schedule": "The schedule is paused.",
    "resume-schedule": "The schedule is resumed, from its next tick.",
    "run": "The schedule's job is enqueued.",
    "subscribe": "The function is subscribed again, to what is published from now on.",
    "unsubscribe": "The function is unsubscribed. The jobs that it already has will still run.",
}
_UNDONE = {
    "interrupted": "Nothing was done, since you had to log in first. Press the button again.",
    "no-pause": "The queue was already paused.",
    "no-resume": "The queue was already running.",
    "no-redrive": "Nothing was left to redrive: it had already been redriven or discarded.",
    "no-discard": "Nothing was left to discard: it had already been redriven or discarded.",
    "no-cancel": "Nothing was left to cancel: those jobs had ended or started.",
    "no-erase": "Nothing was left to erase.",
    "no-pause-schedule": "The schedule was already paused.",
    "no-resume-schedule": "The schedule was not paused.",
    "no-subscribe": "The function was already subscribed.",
    "no-unsubscribe": "The function was already unsubscribed.",
    "redrive-final": "Nothing was redriven: a job can't be once its parent has gone on without it.",
    "signal-late": "Not sent: the job had stopped waiting for that signal.",
    "signal-duplicate": "Not sent: the job already has that signal.",
    "late-completed": "Too late to cancel: the job had completed.",
    "late-dead": "Too late to cancel: the job had died.",
    "late-cancelled": "The job was already cancelled.",
    "late-running": "Not cancelled: the job had started. Cancel again to stop it while it runs.",
    "late-stopping": "The job's handler was already told to stop.",
    "late-changed": "Not cancelled: the job had just changed. Try again.",
}


def asked_for(context: RequestContext) -> Notice | None:
    args = context.request.args
    key = args.get("done", "")
    if key in _DONE:
        words = _DONE[key].format(counted(args.get("jobs", 0, int), "job"))
        return Notice("done", words, args.get("made", type=UUID))
    return Notice("undone", _UNDONE[key]) if key in _UNDONE else None


def sentence(message: str) -> str:
    """An error's message, which is written to follow a colon."""
    text = " ".join(message.split())
    text = text[:1].upper() + text[1:]
    return text if text.endswith((".", "?")) else f"{text}."
