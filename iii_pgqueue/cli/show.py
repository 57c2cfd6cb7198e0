"""`iii-pg jobs show`, which is also `dlq show`."""

from __future__ import annotations

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.listing import RECEIPT
from iii_pgqueue.cli.output import COLOURS, block, json_option, print_json, say, table
from iii_pgqueue.db.jobs import STATUSES
from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.explain import job_reasons
from iii_pgqueue.operations.wording import elapsed, indented, relative, timestamp
from iii_pgqueue.operations.workflows import progress

_LISTS = ("attempts", "reruns", "steps", "awaited", "signals", "audit")


@click.command()
@click.argument("receipt", type=RECEIPT)
@json_option
@pass_target
def show(target: Target, receipt: str, as_json: bool) -> None:
    """Tell a job's whole story, and why it waits."""
    details = target.reports.details(receipt)
    if details is None:
        raise Failure(f"there is no job {receipt}; a finished one may have expired")
    reasons = job_reasons(details)
    if as_json:
        lists = {key: details[key] for key in _LISTS}
        children = details["children"]
        lists |= {"children": children["jobs"], "child_counts": children["counts"]}
        print_json(details["job"] | {"reasons": reasons} | lists)
    else:
        _print_job(details["job"], reasons)
        _print_runs(details)
        _print_steps(details)
        _print_family(details)
        _print_audit(details)


def _print_job(job: Row, reasons: list[str]) -> None:
    say(f"Job {job['id']} is {job['status']}", bold=True, fg=COLOURS.get(job["status"]))
    for reason in reasons:
        say(f"  {reason}")
    say()
    for key in ("queue", "function_id", "group_key", "dedupe_key", "priority", "parent_id"):
        if job[key]:
            say(f"{key:12} {job[key]}")
    for key in ("enqueued_at", "run_at", "started_at", "finished_at"):
        if job[key] and (key, job["status"]) != ("run_at", "suspended"):
            say(f"{key:12} {timestamp(job[key])} ({relative(job[key])})")
    for key in ("payload", "result", "metadata", "progress"):
        if job[key] is not None:
            _heading(key.capitalize())
            block(indented(job[key]), 2)


def _print_runs(details: Row) -> None:
    for each in details["attempts"]:
        took = elapsed(each["started_at"], each["finished_at"])
        _heading(f"Attempt {each['attempt']}: {each['outcome']} after {took}")
        say(f"  began {timestamp(each['started_at'])} on {each['worker']}")
        if each["error"]:
            block(each["error"], 4)
    if reruns := details["reruns"]:
        _heading(_titled("Runs that spent no attempt", reruns, details["rerun_count"]))
        rows = ((timestamp(r["started_at"]), r["cause"], r["worker"], r["detail"]) for r in reruns)
        table(("BEGAN", "CAUSE", "WORKER", "DETAIL"), rows)


def _print_steps(details: Row) -> None:
    if steps := details["steps"]:
        _heading(_titled("Steps", steps, details["step_count"]))
        rows = (
            (s["name"], s["kind"], s["status"], timestamp(s["started_at"]), _outcome(s))
            for s in steps
        )
        table(("NAME", "KIND", "STATUS", "AT", "OUTCOME"), rows, cut=["OUTCOME"])
    if details["awaited"]:
        say(f"Awaited children: {progress(details['awaited'])}")
    if details["signals"]:
        _heading("Signals that it has not taken")
        table(("NAME", "SENT"), ((s["name"], timestamp(s["sent_at"])) for s in details["signals"]))


def _outcome(step: Row) -> str | None:
    if step["kind"] == "gather":
        return progress(step)
    until = step["status"] == "waiting" and step["deadline"]
    return f"until {timestamp(until)}" if until else step["error"] or step["value"]


def _titled(title: str, listed: list[Row], total: int) -> str:
    return title if total == len(listed) else f"{title}: the last {len(listed)} of {total:,}"


def _print_family(details: Row) -> None:
    if details["parent"]:
        _heading("Parent")
        _print_relatives([details["parent"]])
    if counts := details["children"]["counts"]:
        total, listed = sum(counts.values()), details["children"]["jobs"]
        each_status = ", ".join(f"{counts[s]:,} {s}" for s in STATUSES if s in counts)
        _heading(f"Children: {total:,} ({each_status})")
        _print_relatives(listed)
        if total > len(listed):
            say(f"For the rest: iii-pg jobs list --parent {details['job']['id']}")


def _print_audit(details: Row) -> None:
    if details["audit"]:
        _heading("Audit log")
        for entry in details["audit"]:
            who = f"{entry['actor']} (role {entry['role']})"
            say(f"  {timestamp(entry['at'])}  {entry['action']} by {who}")


def _print_relatives(relatives: list[Row]) -> None:
    keys = ("id", "queue", "function_id", "status")
    table(("ID", "QUEUE", "FUNCTION", "STATUS"), ([job[key] for key in keys] for job in relatives))


def _heading(text: str) -> None:
    say()
    say(text, bold=True)
