"""`iii-pg topics`."""

from __future__ import annotations

from typing import Any

import click

from iii_pgqueue.cli.application import find_client
from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.cli.listing import NAME
from iii_pgqueue.cli.output import json_option, print_json, say, table
from iii_pgqueue.db import topics
from iii_pgqueue.operations.wording import counted, quoted
from iii_pgqueue.sync_async import run

_topic = click.argument("topic", type=NAME)
_function = click.argument("function_id", metavar="FUNCTION", type=NAME)


@click.group("topics")
def command() -> None:
    """List, store and end subscriptions."""


@command.command("list")
@click.option("--all", "ended", is_flag=True, help="Also those that were unsubscribed.")
@json_option
@pass_target
def list_(target: Target, ended: bool, as_json: bool) -> None:
    """List each topic's subscribers."""
    rows = [row for row in run(topics.listing(target.pool)) if ended or not row["unsubscribed_at"]]
    if as_json:
        print_json(rows)
    elif not rows:
        say("No topic has a subscriber.")
    else:
        cells = ((r["topic"], r["function_id"], r["queue"], _state(r)) for r in rows)
        table(("TOPIC", "FUNCTION", "QUEUE", "STATE"), cells)


@command.command()
@click.argument("module", required=False)
@pass_target
def sync(target: Target, module: str | None) -> None:
    """Store the subscriptions that MODULE declares, and move those whose queue has changed.

    It ends none, and brings back none that was ended.
    """
    options = click.get_current_context().params
    client = target.client if module is None else find_client(module)
    if client is None:
        raise click.UsageError("name the module that declares the subscriptions")
    declared = client.internals.registry.subscriptions()
    # The database that `iii-pg worker MODULE` would use.
    if options["config"] is not None:
        client.internals.router.config = options["config"]
    pool = client.internals.router.pool if options["database_url"] is None else target.pool
    click.get_current_context().call_on_close(pool.close)
    for difference in run(topics.store(pool, declared, apply=True)):
        say(f"The {difference}.")
    say(f"Checked {counted(len(declared), 'subscription')}.")


@command.command()
@_topic
@_function
@pass_target
def unsubscribe(target: Target, topic: str, function_id: str) -> None:
    """Give FUNCTION no more of TOPIC's messages, whatever workers declare. Its jobs stay."""
    changed = run(topics.set_subscribed(target.pool, topic, function_id, False))
    say(f"{quoted(function_id)} {'is now' if changed else 'was already'} unsubscribed.")


@command.command()
@_topic
@_function
@pass_target
def resubscribe(target: Target, topic: str, function_id: str) -> None:
    """Undo `unsubscribe`. FUNCTION gets the messages that are published from now on."""
    changed = run(topics.set_subscribed(target.pool, topic, function_id, True))
    say(f"{quoted(function_id)} {'is now' if changed else 'was already'} subscribed.")


def _state(row: dict[str, Any]) -> str:
    if row["unsubscribed_at"]:
        return "unsubscribed"
    return counted(row["workers"], "worker") if row["queue_exists"] else "no such queue"
