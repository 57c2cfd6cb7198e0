"""`iii-pg schedules`."""

from __future__ import annotations

import shlex
from typing import Any

import click

from iii_pgqueue import codec
from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.enqueue import producer_for, read_payload
from iii_pgqueue.cli.listing import NAME, limit_option
from iii_pgqueue.cli.output import json_option, print_json, say, table
from iii_pgqueue.client.call import Call, Template
from iii_pgqueue.db import schedules
from iii_pgqueue.operations.wording import in_zone, quoted
from iii_pgqueue.sync_async import run

_name = click.argument("name", type=NAME)


@click.group("schedules")
def command() -> None:
    """List, store, pause and run cron schedules."""


@command.command("list")
@click.argument("prefix", type=NAME, required=False)
@click.option("--troubled", is_flag=True, help="Only those that fail, or are over a minute late.")
@limit_option
@click.option("--after", type=NAME, metavar="NAME", help="Only names that sort after this one.")
@json_option
@pass_target
def list_(target: Target, limit: int, as_json: bool, **wanted: Any) -> None:
    """List the schedules by name, or those whose names start with PREFIX."""
    found = run(schedules.page(target.pool, limit + 1, width=None if as_json else 0, **wanted))
    page = found[:limit]
    if as_json:
        print_json(page)
    elif not page:
        say("No schedule matches.")
    else:
        rows = (
            (
                *(row[key] for key in ("name", "cron", "timezone", "function_id")),
                *(_in_zone(row, key) for key in ("last_tick", "next_tick")),
                _state(row),
            )
            for row in page
        )
        columns = ("NAME", "CRON", "ZONE", "FUNCTION", "LAST TICK", "NEXT TICK", "STATE")
        table(columns, rows, cut=["STATE"])
        if len(found) > limit:
            say(f"For more, add --after {shlex.quote(page[-1]['name'])}", err=True)


@command.command()
@_name
@json_option
@pass_target
def show(target: Target, name: str, as_json: bool) -> None:
    """Print one schedule, with its payload and its last job."""
    row = next(iter(run(schedules.page(target.pool, 1, name=name))), None)
    if row is None:
        raise Failure(f"schedule {quoted(name)} does not exist")
    if as_json:
        print_json(row)
        return
    skipped = f"{row['skipped_ticks']:,}, the last at {_in_zone(row, 'last_skipped_tick')}"
    for label, value in {
        **{
            key: row[key] for key in ("name", "cron", "timezone", "queue", "function_id", "payload")
        },
        "source": "stored" if row["stored"] else "code",
        "state": _state(row),
        "overlap": "allowed" if row["overlap"] else "ticks are skipped",
        "skipped": row["skipped_ticks"] and skipped,
        "last tick": _in_zone(row, "last_tick"),
        "last job": row["last_job"] and f"{row['last_job']} ({row['last_status'] or 'expired'})",
        "next tick": _in_zone(row, "next_tick"),
    }.items():
        say(f"{label:<12} {value or '-'}")


command.add_command(show, "get")


@command.command()
@_name
@click.argument("cron")
@click.argument("queue")
@click.argument("function_id", metavar="FUNCTION")
@click.argument("payload", metavar="[JSON | -]", default="{}")
@click.option("--timezone", default="UTC", show_default=True, help="As Europe/Berlin.")
@click.option("--overlap/--no-overlap", default=True, help="Or skip ticks until the last job ends.")
@pass_target
def put(
    target: Target, name: str, cron: str, queue: str, function_id: str, payload: str, **options: Any
) -> None:
    """Create or replace a stored schedule."""
    client = producer_for(target)
    template = Template(client.internals.producer, function_id, {"queue": queue})
    call: Call[Any] = Call(template, codec.encode(read_payload(payload), "the payload"))
    client.schedules.put(name, cron, call, **options)
    say(f"Schedule {quoted(name)} is stored.")


@command.command()
@_name
@pass_target
def pause(target: Target, name: str) -> None:
    """Fire no ticks until it is resumed."""
    changed = run(schedules.set_paused(target.pool, name, True))
    say(f"Schedule {quoted(name)} {'is now' if changed else 'was already'} paused.")


@command.command()
@_name
@pass_target
def resume(target: Target, name: str) -> None:
    """Go on from the next tick."""
    changed = run(schedules.set_paused(target.pool, name, False))
    say(f"Schedule {quoted(name)} {'is resumed' if changed else 'was not paused'}.")


@command.command("run-now")
@_name
@pass_target
def run_now(target: Target, name: str) -> None:
    """Enqueue its job now, and print the receipt."""
    say(run(schedules.run_now(target.pool, name)).receipt)


@command.command()
@_name
@click.option(
    "--retired", is_flag=True, help="It was declared in code, and has been removed there."
)
@pass_target
def delete(target: Target, name: str, retired: bool) -> None:
    """Delete a stored schedule. The jobs that it has made stay."""
    if not run(schedules.delete(target.pool, name, retired=retired)):
        raise Failure(f"schedule {quoted(name)} does not exist")
    say(f"Schedule {quoted(name)} is deleted.")


def _state(row: dict[str, Any]) -> str:
    if row["paused"]:
        return "paused"
    if not row["active"]:
        return "stopped: no live worker declares it"
    return f"failing: {row['error']}" if row["error"] else "active"


def _in_zone(row: dict[str, Any], key: str) -> str | None:
    return row[key] and in_zone(row[key], row["timezone"])
