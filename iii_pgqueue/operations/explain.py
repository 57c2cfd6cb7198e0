"""Why a job or a queue is not moving, in sentences."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import counted, duration, quoted, relative, timestamp
from iii_pgqueue.operations.workflows import wait_reason


def job_reasons(details: Row) -> list[str]:
    """What an unfinished job waits for, or what a dead one holds up."""
    job, facts = details["job"], details["obstacles"]
    if details["holds_group"]:
        return [f"It holds up group {quoted(job['group_key'])} until it is redriven or discarded."]
    if job["status"] == "dead" and details["final"]:
        return ["Its parent has gone on past its failure, so it can be discarded but not redriven."]
    if facts is None:
        return []
    if job["status"] == "suspended":
        return [wait_reason(details), *_waiting(job, facts)]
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
    for trouble in facts["troubles"]:
        if trouble["jobs"]:
            yield f"It is stalled, {trouble['reason']}{_lasted(trouble)}."
        else:
            yield f"That worker does not respond: {trouble['reason']}{_lasted(trouble)}."


def _waiting(job: Row, facts: Row) -> Iterator[str]:
    queue = f"queue {quoted(job['queue'])}"
    if not facts["due"] and job["status"] != "suspended":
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
    if facts["due"] and (limit := facts["group_limit"]):
        yield f"Its group, {quoted(job['group_key'])}, {_group_limit(limit)}."
    if not facts["served"]:
        yield f"No worker serves the {queue}."
    elif not facts["handled"]:
        yield f"No worker of the {queue} has the function {quoted(job['function_id'])}."
    if facts["due"] and facts["concurrency"]:
        yield f"The {queue} is at its concurrency of {facts['concurrency']}."
    if facts["due"] and facts["rate_limit"]:
        yield f"The {queue} is at its rate limit of {facts['rate_limit']}."
    if facts["due"] and facts["full"]:
        yield f"Each worker that could run it is at its --max-running of {facts['full']}."
    for holder in facts["holders"]:
        yield f"It is held by {holder}, until that commits or rolls back."
    if facts["due"]:
        # Stalled jobs are in its way only if they fill the queue or the workers, or head its group.
        crowded = facts["concurrency"] or facts["full"] or facts["behind"]
        troubles = [each for each in facts["troubles"] if crowded or not each["jobs"]]
        for words in _reported(troubles).values():
            yield f"The {queue} {words}."
    if facts["suspect"]:
        yield "Processes died while they held it, so it waits for a process of its own."


def _group_limit(limit: Row) -> str:
    if "concurrency" in limit:
        return f"is at its group_concurrency of {limit['concurrency']}"
    until = timestamp(limit["until"])
    if limit["rate_limit"]:
        return f"is at its group_rate_limit of {limit['rate_limit']} until {until}"
    return f"was snoozed by a handler until {until}"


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
    return troubles | _reported(queue["troubles"])


def worker_troubles(worker: Row) -> list[str]:
    """What keeps one worker from getting on. `worker` is a row of `Reports.workers`."""
    found = []
    for each in worker["troubles"]:
        where = f"queue {quoted(each['queue'])}" if each["queue"] else "any queue"
        start = f"In {where}," if each["kind"] == "locked" else f"It takes no jobs from {where}:"
        found.append(f"{start} {each['reason']}{_lasted(each)}.")
    for each in worker["stalls"]:
        jobs = f"{counted(len(each['jobs']), 'stalled job')} of queue {quoted(each['queue'])}"
        found.append(f"It has {jobs}, {each['reason']}{_lasted(each)}.")
    return found


def alike(troubles: Iterable[Row]) -> list[Row]:
    """What workers report, oldest first, with those of one cause merged and their `workers`."""
    merged: dict[tuple[str, str], Row] = {}
    for each in troubles:
        row = merged.setdefault((each["kind"], each["reason"]), each | {"jobs": 0, "workers": {}})
        row["jobs"] += each["jobs"] or 0
        row["workers"][each["worker"]] = None
    return list(merged.values())


def trouble_words(trouble: Row) -> str:
    """For a row from `alike`. The sentence follows a queue's name."""
    reason = trouble["reason"] + _lasted(trouble)
    if trouble["jobs"]:
        which = f"{'such as ' if trouble['jobs'] > 1 else ''}{trouble['job']}"
        return f"has {counted(trouble['jobs'], 'stalled job')} ({which}), {reason}"
    if trouble["kind"] == "locked":
        return f"is held up: {reason}"
    return f"is not being served by {workers_words(trouble)}: {reason}"


def workers_words(trouble: Row) -> str:
    first, *others = trouble["workers"]
    return f"worker {first}" + (f" and {len(others)} more" if others else "")


def _reported(troubles: Iterable[Row]) -> dict[str, str]:
    """The oldest of each kind."""
    return {each["kind"]: trouble_words(each) for each in reversed(alike(troubles))}


def _lasted(trouble: Row) -> str:
    since = trouble["since"]
    return "" if since is None else f" (for {duration(int(max(time.time() - since, 1)))})"
