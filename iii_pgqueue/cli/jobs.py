"""`iii-pg jobs`."""

from __future__ import annotations

from typing import Unpack

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.listing import (
    RECEIPT,
    Checked,
    filter_options,
    list_jobs,
    page_options,
    text_argument,
)
from iii_pgqueue.cli.output import COLOURS, block, json_option, print_json, say, table
from iii_pgqueue.db import jobs
from iii_pgqueue.db.jobs import STATUSES, Filter, payload_filter
from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.explain import job_reasons
from iii_pgqueue.operations.wording import elapsed, indented, relative, timestamp
from iii_pgqueue.sync_async import run


@click.group("jobs")
def command() -> None:
    """Find, inspect or cancel jobs."""


@command.command("list")
@text_argument
@filter_options
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--group", help="The key of a FIFO group.")
@click.option("--parent", type=RECEIPT, help="The job that enqueued them.")
@click.option(
    "--payload", type=Checked("json", payload_filter), help='What it contains, as {"order": 7}.'
)
@page_options
@pass_target
def list_(
    target: Target, limit: int, before: str | None, as_json: bool, **wanted: Unpack[Filter]
) -> None:
    """List jobs, newest first.

    TEXT is looked for in the payload, the metadata, the function's name and the keys. It may also
    be the start or the end of a receipt.
    """
    list_jobs(target, wanted, limit, before, as_json)


@command.command()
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
        lists = {key: details[key] for key in ("attempts", "steps", "audit")}
        children = details["children"]
        lists |= {"children": children["jobs"], "child_counts": children["counts"]}
        print_json(details["job"] | {"reasons": reasons} | lists)
    else:
        _print_job(details["job"], reasons)
        _print_history(details)


def _print_job(job: Row, reasons: list[str]) -> None:
    say(f"Job {job['id']} is {job['status']}", bold=True, fg=COLOURS.get(job["status"]))
    for reason in reasons:
        say(f"  {reason}")
    say()
    for key in ("queue", "function_id", "group_key", "dedupe_key", "priority", "parent_id"):
        if job[key]:
            say(f"{key:12} {job[key]}")
    for key in ("enqueued_at", "run_at", "started_at", "finished_at"):
        if job[key]:
            say(f"{key:12} {timestamp(job[key])} ({relative(job[key])})")
    for key in ("payload", "result", "metadata", "progress"):
        if job[key] is not None:
            _heading(key.capitalize())
            block(indented(job[key]), 2)


def _print_history(details: Row) -> None:
    for each in details["attempts"]:
        took = elapsed(each["started_at"], each["finished_at"])
        _heading(f"Attempt {each['attempt']}: {each['outcome']} after {took}")
        say(f"  began {timestamp(each['started_at'])} on {each['worker']}")
        if each["error"]:
            block(each["error"], 4)
    if details["steps"]:
        _heading("Done once")
        rows = ((s["name"], timestamp(s["finished_at"]), s["value"]) for s in details["steps"])
        table(("NAME", "AT", "VALUE"), rows, cut=["VALUE"])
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


@command.command()
@click.argument("receipts", metavar="RECEIPT...", type=RECEIPT, nargs=-1, required=True)
@click.option("--running", is_flag=True, help="Even a job that is running.")
@pass_target
def cancel(target: Target, receipts: tuple[str, ...], running: bool) -> None:
    """Cancel jobs that have not finished."""
    refusals = []
    for receipt in dict.fromkeys(receipts):
        if run(jobs.cancel(target.pool, receipt, running)):
            say(f"Cancelled {receipt}.")
        elif (details := target.reports.details(receipt)) is None:
            refusals.append(f"there is no job {receipt}")
        else:
            status = details["job"]["status"]
            hint = {
                "running": " and already told to stop" if running else ": add --running",
                "dead": ": use `iii-pg dlq discard`",
            }.get(status, "")
            refusals.append(f"job {receipt} is {status}{hint}")
    if refusals:
        raise Failure("; ".join(refusals))
