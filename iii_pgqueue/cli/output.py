"""Tables and JSON. Whatever users wrote stays text: it is neither markup nor an escape code."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click

from iii_pgqueue.db.reports import USER_VALUES
from iii_pgqueue.operations.wording import printable

CELL_WIDTH = 120
COLOURS = {
    "running": "cyan",
    "retrying": "yellow",
    "suspended": "blue",
    "waiting": "blue",
    "failed": "red",
    "timed_out": "red",
    "completed": "green",
    "dead": "red",
    "ok": "green",
    "warning": "yellow",
    "problem": "red",
}

_NOT_PLAIN = re.compile(r"[^\n -~]+")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str = "", **style: Any) -> None:
    click.secho(printable(text), **style)


def block(text: str, indent: int = 0) -> None:
    """Text of several lines. Indented, it can't pass for our own output."""
    for line in text.rstrip("\n").split("\n"):
        say(" " * indent + line)


def print_json(value: Any) -> None:
    print_json_text(_encode(value))


def print_json_text(text: str) -> None:
    # Such characters occur only within strings, where an escape means the same.
    click.echo(_NOT_PLAIN.sub(lambda match: _escape(match[0]), text))


def _escape(text: str) -> str:
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def _encode(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_encode, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (
        f"{json.dumps(key)}: {(item or 'null') if key in USER_VALUES else _encode(item)}"
        for key, item in value.items()
    )
    return f"{{{', '.join(pairs)}}}"


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str | int | None]], cut: Collection[str] = ()
) -> None:
    """Numbers go to the right. In a narrow terminal the `cut` column shrinks, and no other."""
    # Late, since --json has no use for it.
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(columns, *cells, strict=True)]
    room = Console().width if sys.stdout.isatty() else sys.maxsize
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for n, name in enumerate(columns):
        if name in cut:
            excess = max(sum(widths) + 2 * (len(widths) - 1) - room, 0)
            widths[n] = max(min(widths[n] - excess, CELL_WIDTH), min(widths[n], 16))
        numeric = any(isinstance(row[n], int) for row in rows)
        grid.add_column(name, justify="right" if numeric else "left", width=widths[n], no_wrap=True)
    for row in cells:
        styles = (
            COLOURS.get(c, "") if n == "STATUS" else "" for n, c in zip(columns, row, strict=True)
        )
        grid.add_row(*map(Text, row, styles))
    console = Console(width=sum(widths) + 2 * len(widths))
    with console.capture() as captured:
        console.print(grid)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(value: str | int | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(value)
