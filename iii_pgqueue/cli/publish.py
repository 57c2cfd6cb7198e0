"""`iii-pg publish`."""

from __future__ import annotations

import click

from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.cli.enqueue import parse_json, producer_for, read_payload
from iii_pgqueue.cli.output import say
from iii_pgqueue.operations.wording import quoted


@click.command("publish")
@click.argument("topic")
@click.argument("payload", metavar="[JSON | -]", required=False)
@click.option("--metadata", metavar="JSON", help="An object that travels with each job.")
@pass_target
def command(target: Target, topic: str, payload: str | None, metadata: str | None) -> None:
    """Add a job for each of a topic's subscribers, and print one receipt a line.

    The payload is JSON, or - for standard input. It is {} if left out.
    """
    extras = None if metadata is None else parse_json(metadata, "--metadata")
    receipts = producer_for(target).publish(topic, read_payload(payload), metadata=extras)
    for receipt in receipts:
        say(receipt)
    if not receipts:
        say(f"Topic {quoted(topic)} has no subscribers, so nothing was added.", err=True)
