"""A job's steps and waits, in words. A `step` is a row of `iii._job_steps`."""

from __future__ import annotations

from datetime import UTC, datetime

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import elapsed, quoted, relative, timestamp


def current_wait(details: Row) -> Row | None:
    """The step that an unfinished job is waiting in."""
    waits = [step for step in details["steps"] if step["status"] == "waiting"]
    return waits[-1] if waits and not details["job"]["finished_at"] else None


def wait_reason(details: Row) -> str:
    """What a suspended job waits for, and for how long it has."""
    step = current_wait(details)
    if step is None:
        return "Its wait is over, and a worker of its queue will wake it."
    name, so_far = quoted(step["name"]), elapsed(step["started_at"], datetime.now(UTC).isoformat())
    end = step["deadline"] and f"{relative(step['deadline'])}, at {timestamp(step['deadline'])}"
    if step["kind"] == "sleep":
        return f"It has slept for {so_far} in step {name}, and wakes {end}."
    if step["kind"] == "wait_for":
        if any(signal["name"] == step["name"] for signal in details["signals"]):
            return f"The signal {name} has come, and a worker of its queue will wake it."
        limit = f"It times out {end}." if end else "It has no timeout."
        return f"It has waited {so_far} for the signal {name}. {limit}"
    if step["kind"] == "call":
        return f"It has waited {so_far} for job {step['child']}, its child in step {name}."
    return f"It has waited {so_far} for the children of step {name}: {progress(step)}."


def progress(counts: Row) -> str:
    """`counts` is a `gather` step, or a job's `awaited`."""
    words = f"{counts['completed']:,} of {counts['total']:,} completed"
    return words + "".join(f", {counts[s]:,} {s}" for s in ("dead", "cancelled") if counts[s])
