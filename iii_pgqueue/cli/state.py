"""`iii-pg state`."""

from __future__ import annotations

import shlex

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.listing import NAME, limit_option
from iii_pgqueue.cli.output import CELL_WIDTH, json_option, print_json, print_json_text, say, table
from iii_pgqueue.operations.wording import indented, quoted, relative


@click.group("state")
def command() -> None:
    """Read the key-value state."""


@command.command()
@click.argument("scope", type=NAME)
@click.argument("key", type=NAME)
@json_option
@pass_target
def get(target: Target, scope: str, key: str, as_json: bool) -> None:
    """Print a key's value. With --json, also when and by which job it was written."""
    row = target.reports.state(scope, key)
    if row is None:
        raise Failure(f"scope {quoted(scope)} has no key {quoted(key)}")
    if as_json:
        print_json(row)
    else:
        print_json_text(indented(row["value"]))


@command.command("list")
@click.argument("scope", type=NAME, required=False)
@limit_option
@click.option("--after", type=NAME, metavar="KEY", help="Only keys that sort after this one.")
@json_option
@pass_target
def list_(target: Target, scope: str | None, limit: int, after: str | None, as_json: bool) -> None:
    """List a scope's keys in order or, with no SCOPE, all the scopes."""
    if scope is None:
        scopes = target.reports.scopes()
        if as_json:
            print_json(scopes)
        else:
            table(["SCOPE"], ([name] for name in scopes))
        return
    found = target.reports.state_page(scope, limit + 1, after, None if as_json else CELL_WIDTH + 1)
    page = found[:limit]
    if as_json:
        print_json(page)
        return
    rows = ((r["key"], relative(r["updated_at"]), r["job_id"], r["value"]) for r in page)
    table(("KEY", "UPDATED", "BY JOB", "VALUE"), rows, cut=["VALUE"])
    if len(found) > limit:
        say(f"For more, add --after {shlex.quote(page[-1]['key'])}", err=True)
