"""What `jobs` and `dlq` share: their filters, and a page of jobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from iii_pgqueue import codec
from iii_pgqueue.cli.common import Target
from iii_pgqueue.cli.output import CELL_WIDTH, json_option, print_json, say, table
from iii_pgqueue.db import receipts
from iii_pgqueue.db.jobs import Filter, text_filter
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.operations.wording import relative

F = TypeVar("F", bound=Callable[..., Any])


class Checked(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value that one of the library's checks accepts. What it refuses is wrong use."""

    def __init__(self, name: str, check: Callable[[str], Any]) -> None:
        self.name = name
        self._check = check

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._check(value)
        except InvalidInput as error:
            self.fail(str(error), param, ctx)


def _receipt(text: str) -> str:
    try:
        return receipts.parse(text)
    except InvalidInput as error:
        raise InvalidInput(f"{error}; `iii-pg jobs list TEXT` finds one by a part") from None


RECEIPT = Checked("receipt", _receipt)
# Never empty: an unset shell variable must not widen a discard.
NAME = Checked("text", lambda text: codec.name(text, "it"))

text_argument = click.argument("text", type=Checked("text", text_filter), required=False)
limit_option = click.option(
    "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True, help="Rows a page."
)


def filter_options(command: F) -> F:
    command = click.option("--error", type=NAME, help="Text within the last error.")(command)
    command = click.option("--function", "function_id", type=NAME, help="Its id.")(command)
    return click.option("-q", "--queue", type=NAME, help="Its name.")(command)


def page_options(command: F) -> F:
    before = click.option("--before", type=RECEIPT, help="Only jobs older than this one.")
    return limit_option(before(json_option(command)))


def confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:  # as in a script, with nobody to answer
        click.echo(err=True)
        return False


def list_jobs(
    target: Target, wanted: Filter, limit: int, before: str | None, as_json: bool
) -> None:
    page = target.reports.search(wanted, limit, before, width=None if as_json else CELL_WIDTH + 1)
    if as_json:
        print_json(page.jobs)
        return
    if not page.jobs:
        say("No job matches.")
        if wanted.get("function_id") or wanted.get("payload") is not None:
            say("--function and --payload match exactly. To search by a part, give TEXT.", err=True)
        return
    rows = (
        (
            *(job[key] for key in ("id", "queue", "function_id", "status", "attempt")),
            relative(job["enqueued_at"]),
            job["last_error"] if job["status"] in ("dead", "retrying") else job["payload"],
        )
        for job in page.jobs
    )
    last = "ERROR" if wanted.get("status") in ("dead", "retrying") else "PAYLOAD OR ERROR"
    table(("ID", "QUEUE", "FUNCTION", "STATUS", "TRIES", "ENQUEUED", last), rows, cut=[last])
    if page.next is not None:
        say(f"For older ones, add --before {page.next}", err=True)
