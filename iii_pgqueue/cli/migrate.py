"""`iii-pg migrate`."""

from __future__ import annotations

import json
from collections.abc import Iterator

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target, printable
from iii_pgqueue.db.migrate import WAIT_SECONDS, Report, check, migrate, script


@click.command("migrate")
@click.option("--sql", "print_sql", is_flag=True, help="Print the SQL, and run nothing.")
@click.option(
    "--from", "current", metavar="REVISION", help="With --sql: the revision that it upgrades."
)
@click.option(
    "--wait",
    type=click.FloatRange(0, 86_400),
    default=WAIT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long running jobs and open transactions get to end.",
)
@click.option("--check", "only_check", is_flag=True, help="Change nothing; exit 1 if out of date.")
@pass_target
def command(
    target: Target, print_sql: bool, current: str | None, wait: float, only_check: bool
) -> None:
    """Install or update the schema and the queues."""
    if print_sql and only_check:
        raise click.UsageError("--sql and --check can't be used together")
    if current is not None and not print_sql:
        raise click.UsageError("--from needs --sql; otherwise the database says where it is")
    if print_sql:
        click.echo(script(target.config, current, wait).encode(), nl=False)
        return
    url, config = target.url, target.config
    report = check(url, config) if only_check else migrate(url, config, wait)
    for line in _describe(report, done=not only_check):
        click.echo(printable(line))
    if only_check and report.changed:
        raise Failure("the database is out of date; run `iii-pg migrate`")
    click.echo("The database is up to date.")


def _describe(report: Report, *, done: bool) -> Iterator[str]:
    for revision in report.revisions:
        yield f"revision {revision}: {'applied' if done else 'not applied'}"
    if report.definitions:
        yield f"functions and views: {'installed' if done else 'out of date'}"
    for queue in report.queues:
        if queue.added:
            yield f"queue {queue.queue}: {'added' if done else 'missing'}"
            continue
        for key, (stored, wanted) in queue.changes.items():
            yield f"queue {queue.queue}: {key} {json.dumps(stored)} -> {json.dumps(wanted)}"
