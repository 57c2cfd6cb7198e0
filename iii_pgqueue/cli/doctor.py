"""`iii-pg doctor`."""

from __future__ import annotations

from dataclasses import asdict, replace

import click

from iii_pgqueue.cli.common import Failure, Target, pass_target
from iii_pgqueue.cli.output import COLOURS, json_option, print_json, say
from iii_pgqueue.errors import in_users_terms
from iii_pgqueue.operations.doctor import examine
from iii_pgqueue.operations.wording import counted


@click.command("doctor")
@json_option
@pass_target
def command(target: Target, as_json: bool) -> None:
    """Check the set-up, and say what to do about each fault.

    It exits with 1 if there is a problem, which is whatever stops jobs from running.
    """
    findings = [
        replace(each, advice=each.advice and in_users_terms(each.advice))
        for each in examine(target.url, target.config_source)
    ]
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            say(f"{finding.level:9}", fg=COLOURS[finding.level], nl=False)
            say(f"{finding.check:12}{finding.message}")
            if finding.advice:
                say(f"{'':21}{finding.advice}")
    if problems := sum(finding.level == "problem" for finding in findings):
        raise Failure(f"found {counted(problems, 'problem')}")
