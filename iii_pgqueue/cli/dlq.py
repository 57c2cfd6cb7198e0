"""`iii-pg dlq`."""

from __future__ import annotations

from typing import Literal, Unpack

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.listing import (
    NAME,
    RECEIPT,
    confirmed,
    filter_options,
    limit_option,
    list_jobs,
    page_options,
    text_argument,
)
from iii_pgqueue.cli.output import CELL_WIDTH, json_option, print_json, say, table
from iii_pgqueue.cli.show import show
from iii_pgqueue.db import jobs
from iii_pgqueue.db.jobs import Filter
from iii_pgqueue.operations.failures import told_apart
from iii_pgqueue.operations.wording import counted, relative
from iii_pgqueue.sync_async import run

_ids_argument = click.argument("ids", metavar="[RECEIPT]...", type=RECEIPT, nargs=-1)
_all_option = click.option("--all", "everything", is_flag=True, help="Those of every queue.")
_cause_option = click.option("--cause", type=NAME, help="One kind of error, from `dlq errors`.")


@click.group("dlq", commands=[show])
def command() -> None:
    """Inspect, redrive or discard dead letters."""


@command.command("list")
@text_argument
@filter_options
@_cause_option
@page_options
@pass_target
def list_(
    target: Target, limit: int, before: str | None, as_json: bool, **wanted: Unpack[Filter]
) -> None:
    """List dead letters, newest first."""
    list_jobs(target, {**wanted, "status": "dead"}, limit, before, as_json)


@command.command()
@filter_options
@limit_option
@json_option
@pass_target
def errors(target: Target, limit: int, as_json: bool, **wanted: Unpack[Filter]) -> None:
    """Count dead letters by their error, commonest first."""
    found = target.reports.dead_groups(wanted, limit)
    groups = found["groups"]
    if as_json:
        print_json(groups)
    elif not groups:
        say("No job matches.")
    else:
        texts = told_apart([group["error"] or "" for group in groups], CELL_WIDTH)
        rows = (
            (g["jobs"], g["queue"], g["function_id"], relative(g["last_at"]), g["cause_id"], text)
            for g, text in zip(groups, texts, strict=True)
        )
        table(("JOBS", "QUEUE", "FUNCTION", "LAST", "CAUSE", "ERROR"), rows)
    if len(groups) < found["kinds"]:
        total = f"{counted(found['jobs'], 'job')} with {counted(found['kinds'], 'error')}"
        say(f"There are {total} in all. For more, raise --limit.", err=True)


@command.command()
@_ids_argument
@filter_options
@_cause_option
@_all_option
@pass_target
def redrive(target: Target, /, everything: bool, **given: Unpack[Filter]) -> None:
    """Run dead jobs again, each with a fresh set of attempts."""
    _resolve(target, "redrive", _chosen(given, everything))


@command.command()
@_ids_argument
@filter_options
@_cause_option
@_all_option
@click.option("-y", "--yes", is_flag=True, help="Don't ask.")
@pass_target
def discard(target: Target, /, everything: bool, yes: bool, **given: Unpack[Filter]) -> None:
    """Give up on dead jobs, which become cancelled.

    Unless they are named by their receipts, it asks first.
    """
    wanted = _chosen(given, everything)
    if not yes and not wanted["ids"]:
        count, wanted = target.reports.dead_count(wanted)
        if count and not confirmed(f"Discard {counted(count, 'dead letter')} for good?"):
            raise Failure("nothing was discarded; answer y, or pass --yes")
    _resolve(target, "discard", wanted)


def _chosen(given: Filter, everything: bool) -> Filter:
    if any(given.values()) == everything:
        raise click.UsageError(
            "give receipts, --queue, --function, --error or --cause; or else --all"
        )
    return {**given, "ids": given["ids"] or None}


def _resolve(target: Target, action: Literal["redrive", "discard"], wanted: Filter) -> None:
    count = run(jobs.resolve_dead(target.pool, action, **wanted))
    say(f"{'Redrove' if action == 'redrive' else 'Discarded'} {counted(count, 'job')}.")
    named = len(set(wanted["ids"] or ()))
    if count < named:
        raise Failure(f"{named - count} of the {counted(named, 'receipt')} matched no dead letter")
