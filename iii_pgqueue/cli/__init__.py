"""The `iii-pg` command."""

from __future__ import annotations

from importlib import import_module

import click

from iii_pgqueue.cli.common import Failure
from iii_pgqueue.errors import IIIError

_COMMANDS = {
    "migrate": "iii_pgqueue.cli.migrate",
    "worker": "iii_pgqueue.cli.worker",
    "enqueue": "iii_pgqueue.cli.enqueue",
    "publish": "iii_pgqueue.cli.publish",
    "status": "iii_pgqueue.cli.status",
    "jobs": "iii_pgqueue.cli.jobs",
    "dlq": "iii_pgqueue.cli.dlq",
    "queue": "iii_pgqueue.cli.queue",
    "schedules": "iii_pgqueue.cli.schedules",
    "topics": "iii_pgqueue.cli.topics",
    "state": "iii_pgqueue.cli.state",
    "doctor": "iii_pgqueue.cli.doctor",
    "dashboard": "iii_pgqueue.cli.dashboard",
    "dev": "iii_pgqueue.cli.dev",
}


class _Commands(click.Group):
    """Imports only the command that runs, so that `enqueue` doesn't wait for Alembic to load."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(_COMMANDS[cmd_name]).command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except IIIError as error:
            raise Failure(str(error)) from error


@click.group("iii-pg", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="iii-pgqueue", prog_name="iii-pg")
def main() -> None:
    """A durable job queue on PostgreSQL."""
