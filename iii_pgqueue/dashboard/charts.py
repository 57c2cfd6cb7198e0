"""A period's figures as bars, which a template draws in SVG."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import duration

PERIODS = {"hour": "minute", "day": "half hour", "week": "3 hours"}
"""What one bar stands for in each."""


class Bar(NamedTuple):
    step: int
    percent: float
    label: str


class Chart(NamedTuple):
    key: str
    title: str
    note: str
    total: str
    """The figure for the whole period."""
    top: str
    bars: list[Bar]


def charts(history: Row, period: str) -> list[Chart]:
    died = f", {history['total']['died']:,} fatal" if history["total"]["died"] else ""
    count = "{:,.0f}".format
    return [
        _chart(history, "completed", "Throughput", f"jobs completed each {PERIODS[period]}", count),
        _chart(history, "failed", "Failures", f"attempts that failed{died}", count),
        _chart(history, "wait_p95", "Waiting time", "p95 from due to start", duration),
        _chart(history, "run_p95", "Run time", "p95 from start to end", duration),
    ]


def _chart(history: Row, key: str, title: str, note: str, spell: Callable[[float], str]) -> Chart:
    points = [point for point in history["points"] if point[key]]
    top = _round_up(max((point[key] for point in points), default=0))
    start = datetime.fromisoformat(history["start"]).astimezone(UTC)
    bars = []
    for point in points:
        began = start + timedelta(seconds=point["step"] * history["step"])
        label = f"{began:%a %H:%M %Z}: {spell(point[key])}"
        if key == "failed" and point["died"]:
            label += f", {point['died']:,} fatal"
        bars.append(Bar(point["step"], round(max(100 * point[key] / top, 1), 1), label))
    total = history["total"][key]
    return Chart(key, title, note, "" if total is None else spell(total), spell(top), bars)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    step = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / step) * step
