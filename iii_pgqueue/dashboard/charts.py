"""The last hour as bars, which a template draws in SVG."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import duration

MINUTES = 60


class Bar(NamedTuple):
    minute: int
    percent: float
    label: str


class Chart(NamedTuple):
    title: str
    note: str
    latest: str
    top: str
    bars: list[Bar]


def charts(history: Row) -> list[Chart]:
    finished: dict[int, float] = {}
    waits: dict[int, float] = {}
    for point in history["points"]:
        minute = point["minute"]
        finished[minute] = finished.get(minute, 0) + point["jobs"]
        if point["wait_p95"] is not None:
            waits[minute] = max(waits.get(minute, 0), point["wait_p95"])
    estimated = any(point["estimated"] for point in history["points"])
    several = len({point["queue"] for point in history["points"]}) > 1
    start = datetime.fromisoformat(history["start"]).astimezone(UTC)
    return [
        _chart(
            "Throughput",
            "jobs finished a minute" + (", estimated" if estimated else ""),
            *(finished, "{:,.0f}".format, start),
        ),
        _chart(
            "Waiting time",
            "p95 from due to start, sampled" + (", slowest queue" if several else ""),
            *(waits, duration, start),
        ),
    ]


def _chart(
    title: str, note: str, values: dict[int, float], spell: Callable[[float], str], start: datetime
) -> Chart:
    top = _round_up(max(values.values(), default=0))
    bars = [
        Bar(
            minute,
            round(max(100 * value / top, 1), 1),
            f"{start + timedelta(minutes=minute):%H:%M %Z}: {spell(value)}",
        )
        for minute, value in values.items()
    ]
    latest = values.get(MINUTES - 1)
    return Chart(title, note, "" if latest is None else spell(latest), spell(top), bars)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    step = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / step) * step
