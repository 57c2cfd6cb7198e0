"""`iii-pg status`."""

from __future__ import annotations

import click

from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.cli.output import json_option, print_json, say, table
from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.explain import queue_troubles
from iii_pgqueue.operations.failures import failure_rate, is_failing, told_apart
from iii_pgqueue.operations.wording import duration, quoted, relative

_GROUPS = 5
_COUNTS = ("scheduled", "queued", "running", "retrying", "suspended", "dead", "workers")


@click.command("status")
@json_option
@pass_target
def command(target: Target, as_json: bool) -> None:
    """Show the queues and workers, and what is stuck."""
    queues, workers = target.reports.queues(), target.reports.workers()
    failing = [each for each in target.reports.failures() if is_failing(each)]
    groups = target.reports.groups(count=_GROUPS)
    if as_json:
        print_json({"queues": queues, "groups": groups, "workers": workers, "failing": failing})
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
    _show_groups(groups)
    if workers:
        say()
        rows = (
            (
                worker["name"],
                worker["running"],
                relative(worker["started_at"]),
                relative(worker["seen_at"]) + _state(worker),
                ", ".join(worker["queues"]),
            )
            for worker in workers
        )
        table(("WORKER", "RUNNING", "STARTED", "SEEN", "QUEUES"), rows, cut=["QUEUES"])
    troubles = [
        (each["queue"], words) for each in queues for words in queue_troubles(each).values()
    ]
    if troubles or failing:
        say()
    for each in failing:
        say(f"Queue {quoted(each['queue'])} is failing: {failure_rate(each)}.", fg="red")
        say(f"  {each['function_id']}: {told_apart([each['error'] or ''], 300)[0]}")
    for name, words in troubles:
        say(f"Queue {quoted(name)} {words}.", fg="yellow")


def _show_groups(groups: dict[str, Row]) -> None:
    """Each queue's largest groups, and the largest of those that a limit holds back."""
    rows = [
        (
            queue,
            group["group_key"] or "(none)",
            *(group[key] for key in ("jobs", "running", "due")),
            duration(group["oldest_due_age"]) if group["due"] else None,
            group["limited_by"] if group["due"] else None,
        )
        for queue, of in sorted(groups.items())
        for group in {each["group_key"]: each for each in of["largest"] + of["limited"]}.values()
    ]
    if rows:
        say()
        heads = "QUEUE", "LARGEST GROUPS", "JOBS", "RUNNING", "DUE", "OLDEST", "LIMITED BY"
        table(heads, rows, cut=["LARGEST GROUPS"])


def _state(worker: Row) -> str:
    if not worker["alive"]:
        return " (silent)"
    return " (draining)" if worker["draining"] else ""
