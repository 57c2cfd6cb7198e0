"""`iii-pg dev`."""

from __future__ import annotations

import shlex
import signal
from contextlib import suppress

import click

from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster


@click.command("dev")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="Also listen on 127.0.0.1, where any local user can connect with no password.",
)
@pass_target
def command(target: Target, port: int | None) -> None:
    """Run a throwaway local PostgreSQL, migrated.

    It prints the URL and runs until Ctrl-C, which deletes the data.
    """
    if click.get_current_context().params["database_url"] is not None:
        raise click.UsageError("dev starts its own database, so it takes no --database-url")
    config = target.config  # a bad file should fail before the slow part
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Cluster(port=port) as cluster:
        url = cluster.create_database("iii")
        migrate(url, config)
        click.echo(url)
        click.echo(
            "\nPostgreSQL is ready. In another terminal:\n\n"
            f"    export III_DATABASE_URL={shlex.quote(url)}\n\n"
            "Ctrl-C stops it and deletes its data.",
            err=True,
        )
        while True:
            signal.pause()
