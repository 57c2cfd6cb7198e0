"""`iii-pg jobs`."""

from __future__ import annotations

from typing import Unpack

import click

from iii_pgqueue import codec
from iii_pgqueue.cli.bulk import cancel, erase
from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.enqueue import read_payload
from iii_pgqueue.cli.listing import (
    NAME,
    RECEIPT,
    Checked,
    filter_options,
    list_jobs,
    page_options,
    text_argument,
)
from iii_pgqueue.cli.output import say
from iii_pgqueue.cli.show import show
from iii_pgqueue.db import steps
from iii_pgqueue.db.call import os_user
from iii_pgqueue.db.jobs import STATUSES, Filter, payload_filter
from iii_pgqueue.operations.wording import quoted
from iii_pgqueue.sync_async import run


@click.group("jobs", commands=[show, cancel, erase])
def command() -> None:
    """Find, inspect, signal, cancel or erase jobs."""


@command.command("list")
@text_argument
@filter_options
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--group", help="The key of a group.")
@click.option("--parent", type=RECEIPT, help="The job that enqueued them.")
@click.option(
    "--payload", type=Checked("json", payload_filter), help='What it contains, as {"order": 7}.'
)
@click.option("--metadata", type=Checked("json", payload_filter), help="The same for the metadata.")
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
@click.argument("name", type=NAME)
@click.argument("data", metavar="[JSON | -]", default="null")
@click.option("--dedupe-key", type=NAME, help="A second signal with this key is dropped.")
@pass_target
def signal(target: Target, receipt: str, name: str, data: str, dedupe_key: str | None) -> None:
    """Send a job a signal, for its `wait_for`."""
    text = codec.encode(read_payload(data, "the signal's data"), "the signal's data")
    # First, since the signal may end this wait and let the job begin another.
    recorded = run(steps.read(target.pool, receipt))
    awaited = [step.id.name for step in recorded if step.kind == "wait_for" and not step.over]
    if not run(steps.send_signal(target.pool, receipt, name, text, dedupe_key, os_user())):
        raise Failure(f"job {receipt} has completed or was cancelled, so it takes no signal")
    say(f"Sent {quoted(name)} to {receipt}.")
    if awaited and name not in awaited:
        say(f"The job is waiting for {quoted(awaited[-1])}, and keeps this one for later.")
