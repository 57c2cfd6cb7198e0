"""`iii-pg status`."""

from __future__ import annotations

import click

from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.cli.output import json_option, print_json, say, table
from iii_pgqueue.operations.explain import queue_troubles
from iii_pgqueue.operations.wording import duration, quoted, relative

_COUNTS = ("scheduled", "queued", "running", "retrying", "dead", "workers")


@click.command("status")
@json_option
@pass_target
def command(target: Target, as_json: bool) -> None:
    """Show the queues and workers, and what is stuck."""
    queues, workers = target.reports.queues(), target.reports.workers()
    if as_json:
        print_json({"queues": queues, "workers": workers})
        return
    table(
        ("QUEUE", *map(str.upper, _COUNTS), "OLDEST"),
        (
            (
                queue["queue"],
                *(queue[key] for key in _COUNTS),
                duration(queue["oldest_queued_age"]) if queue["queued"] else None,
            )
            for queue in queues
        ),
    )
    if workers:
        say()
        rows = (
            (
                worker["name"],
                worker["running"],
                relative(worker["started_at"]),
                relative(worker["seen_at"]) + ("" if worker["alive"] else " (silent)"),
                ", ".join(worker["queues"]),
            )
            for worker in workers
        )
        table(("WORKER", "RUNNING", "STARTED", "SEEN", "QUEUES"), rows, cut=["QUEUES"])
    troubles = [
        (each["queue"], words) for each in queues for words in queue_troubles(each).values()
    ]
    if troubles:
        say()
    for name, words in troubles:
        say(f"Queue {quoted(name)} {words}.", fg="yellow")
