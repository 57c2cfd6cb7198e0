"""`iii-pg jobs cancel` and `iii-pg jobs erase`, which may act on many jobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.listing import NAME, RECEIPT, Checked, F, confirmed
from iii_pgqueue.cli.output import say
from iii_pgqueue.db import bulk, jobs
from iii_pgqueue.db.jobs import Filter, payload_filter, text_filter
from iii_pgqueue.operations.wording import counted
from iii_pgqueue.sync_async import run

_JSON = Checked("json", payload_filter)
_UNFINISHED = click.Choice(["scheduled", "queued", "running", "retrying", "suspended"])


def _only(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(values) > 1:  # keeping the last, as is usual, would drop a condition
        raise click.BadParameter("give it only once")
    return values[0] if values else None


def _condition(*names: str, type: Any = NAME, help: str) -> Callable[[F], F]:
    return click.option(*names, type=type, multiple=True, callback=_only, help=help)


def _shared_options(command: F) -> F:
    for option in (
        click.option("-y", "--yes", is_flag=True, help="Don't ask."),
        _condition("--metadata", type=_JSON, help='What it contains, as {"user": 7}.'),
        _condition("--payload", type=_JSON, help='What it contains, as {"order": 7}.'),
        _condition("--group", help="The key of a group."),
        _condition("--function", "function_id", help="Its id."),
        _condition("-q", "--queue", help="Its name."),
        click.argument("ids", metavar="[RECEIPT]...", type=RECEIPT, nargs=-1),
    ):
        command = option(command)
    return command


@click.command()
@_shared_options
@_condition("--status", type=_UNFINISHED, help="Only those that have it.")
@_condition("--parent", type=RECEIPT, help="The job that enqueued them.")
@_condition("--error", help="Text within the last error.")
@_condition("--text", type=Checked("text", text_filter), help="As the TEXT of `jobs list`.")
@click.option("--all", "everything", is_flag=True, help="Those of every queue.")
@click.option("--running", is_flag=True, help="Even a job that is running.")
@pass_target
def cancel(
    target: Target, /, everything: bool, running: bool, yes: bool, **given: Unpack[Filter]
) -> None:
    """Cancel jobs that have not finished, and whatever they await.

    Unless they are named by their receipts, it asks first.
    """
    receipts, wanted = given["ids"], given | Filter(ids=None)
    filtered = any(value is not None for value in wanted.values())
    if [bool(receipts), filtered, everything].count(True) != 1:
        raise click.UsageError("give receipts, or filters such as --queue, or else --all")
    if receipts:
        _cancel_each(target, list(dict.fromkeys(receipts)), running)
        return
    if wanted["status"] == "running" and not running:
        raise click.UsageError("to cancel running jobs, add --running")
    if not yes:
        count, wanted = run(bulk.count_to_cancel(target.pool, wanted, running))
        if not count:
            say("No job matches.")
            return
        if not confirmed(f"Cancel {counted(count, 'job')}?"):
            raise Failure("nothing was cancelled; answer y, or pass --yes")
    say(f"Cancelled {counted(run(bulk.cancel(target.pool, wanted, running)), 'job')}.")


def _cancel_each(target: Target, receipts: list[str], running: bool) -> None:
    refusals = []
    for receipt in receipts:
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


@click.command()
@_shared_options
@pass_target
def erase(target: Target, /, yes: bool, **given: Unpack[Filter]) -> None:
    """Remove every copy of jobs' values and errors, for good.

    It cancels those that have not ended, and any parent that needs their results. Unless they are
    named by their receipts, it asks first.
    """
    wanted = given | Filter(ids=given["ids"] or None)
    if all(wanted.get(key) is None for key in ("ids", "payload", "metadata", "group")):
        raise click.UsageError("give receipts, --payload, --metadata or --group")
    if not yes and not wanted["ids"]:
        count, wanted = run(bulk.count_to_erase(target.pool, wanted))
        if count and not confirmed(f"Erase {counted(count, 'job')} for good?"):
            raise Failure("nothing was erased; answer y, or pass --yes")
    count = run(bulk.erase(target.pool, wanted))
    say(f"Erased {counted(count, 'job')}.")
    named = len(set(given["ids"] or ()))
    if count < named:
        raise Failure(f"{named - count} of the {counted(named, 'receipt')} matched no job")
