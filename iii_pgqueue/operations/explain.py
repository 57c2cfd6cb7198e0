"""Why a job or a queue is not moving, in sentences."""

from __future__ import annotations

from collections.abc import Iterator

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import counted, quoted, relative, timestamp


def job_reasons(details: Row) -> list[str]:
    """What an unfinished job waits for, or what a dead one holds up."""
    job, facts = details["job"], details["obstacles"]
    if details["holds_group"]:
        return [f"It holds up group {quoted(job['group_key'])} until it is redriven or discarded."]
    if facts is None:
        return []
    if job["status"] == "running":
        return list(_running(facts))
    return list(_waiting(job, facts)) or ["It is due, and waits for its turn in the queue."]


def _running(facts: Row) -> Iterator[str]:
    yield f"It runs on worker {facts['worker']}."
    if not facts["worker_alive"]:
        yield "That worker has gone silent. Any live worker will take the job back."
    if facts["revoked"]:
        ended = "was cancelled" if facts["revoked"] == "cancelled" else "timed out"
        yield f"It {ended}, and its handler has not stopped yet."


def _waiting(job: Row, facts: Row) -> Iterator[str]:
    queue = f"queue {quoted(job['queue'])}"
    if not facts["due"]:
        what = "Its next attempt" if job["status"] == "retrying" else "It"
        yield f"{what} is due {relative(job['run_at'])}, at {timestamp(job['run_at'])}."
    if facts["paused"]:
        yield f"The {queue} is paused."
    if until := facts["snoozed_until"]:
        yield f"A handler snoozed the {queue} until {timestamp(until)}."
    if facts["held_by"]:
        yield f"Its group is held by dead job {facts['held_by']}: redrive or discard that."
    elif facts["behind"]:
        yield f"It is behind job {facts['behind']}, the head of its group."
    if not facts["served"]:
        yield f"No worker serves the {queue}."
    elif not facts["handled"]:
        yield f"No worker of the {queue} has the function {quoted(job['function_id'])}."
    if facts["due"] and facts["concurrency"]:
        yield f"The {queue} is at its concurrency of {facts['concurrency']}."
    if facts["due"] and facts["rate_limit"]:
        yield f"The {queue} is at its rate limit of {facts['rate_limit']}."
    if facts["suspect"]:
        yield "Processes died while they held it, so it waits for a process of its own."


def waiting(queue: Row) -> int:
    return int(queue["scheduled"] + queue["queued"] + queue["retrying"])


def queue_troubles(queue: Row) -> dict[str, str]:
    """What stops a queue's jobs, by kind. Each sentence follows the queue's name."""
    troubles = {}
    if queue["paused"]:
        troubles["paused"] = "is paused"
    if until := queue["snoozed_until"]:
        troubles["snoozed"] = f"is snoozed by a handler until {timestamp(until)}"
    functions = ", ".join(
        f"{quoted(each['function_id'])} ({counted(each['jobs'], 'job')})"
        for each in queue["unhandled"][:10]
    )
    if len(queue["unhandled"]) > 10:
        functions += f" and {len(queue['unhandled']) - 10:,} more"
    if not queue["workers"] and (functions or queue["running"]):
        troubles["workers"] = "has no worker" + (functions and f" to run {functions}")
    elif functions:
        troubles["functions"] = f"has jobs whose function none of its workers has: {functions}"
    if groups := queue["held_groups"]:
        troubles["held"] = f"has {counted(groups, 'group')} held by a dead job"
    return troubles
