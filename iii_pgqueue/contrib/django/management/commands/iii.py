"""`manage.py iii COMMAND`, which is `iii-pg COMMAND` on the project's database."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import connections

from iii_pgqueue.contrib import run_command
from iii_pgqueue.contrib.django import iii
from iii_pgqueue.errors import IIIError


class Command(BaseCommand):
    help = "Run and manage background jobs."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has already acted on these two. All else, `--help` too, is the subcommand's.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        try:
            self._run(parser.parse_known_args(argv[2:])[1])
        except CommandError as error:
            sys.exit(f"Error: {error}")

    def handle(self, *arguments: str, **options: Any) -> None:
        """For `call_command`, which expects an exception and not an exit."""
        out, err = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        try:
            with redirect_stdout(out), redirect_stderr(err):
                self._run(list(arguments))
        except SystemExit as end:
            if end.code:
                raise CommandError(f"iii {' '.join(arguments[:1])} failed") from None

    def _run(self, arguments: list[str]) -> None:
        if arguments[:1] == ["worker"]:
            self.check()
            # The worker's processes are forked from this one, and must share no socket.
            for connection in connections.all(initialized_only=True):
                connection.close()
                if getattr(connection, "pool", None):
                    connection.close_pool()  # type: ignore[attr-defined]
        try:
            run_command(iii, arguments, "manage.py iii")
        except IIIError as error:
            raise CommandError(str(error)) from error
