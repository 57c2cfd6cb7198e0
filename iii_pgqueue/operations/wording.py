"""Numbers, times and values as people read them, in the terminal and in the dashboard."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|\[\]|\{\}|, |[\[\]{}]')
_LONGEST_INDENTED = 100_000


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it can't drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    # A unit is used from two of it on, so that rounding hides little.
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return f"{round(seconds / size, 1 if seconds < 10 else 0):g} {unit}"


def timestamp(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def in_zone(moment: str, timezone: str) -> str:
    zone: tzinfo
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError):  # this machine may lack the zone
        zone = UTC
    return f"{datetime.fromisoformat(moment).astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def relative(moment: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"{duration(int(seconds))} ago" if seconds > 0 else f"in {duration(int(-seconds))}"


def elapsed(start: str, end: str) -> str:
    return duration((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds())


def indented(text: str) -> str:
    """JSON as PostgreSQL prints it, laid out without being parsed. A huge value is left as is."""
    depth = 0

    def lay_out(match: re.Match[str]) -> str:
        nonlocal depth
        token = match[0]
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        newline = "\n" + "  " * min(depth, 20)
        if token in ("[", "{", ", "):
            return token[0] + newline
        return newline + token if token in ("]", "}") else token

    return text if len(text) > _LONGEST_INDENTED else _TOKEN.sub(lay_out, text)
