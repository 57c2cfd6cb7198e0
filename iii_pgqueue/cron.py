"""Cron expressions in a time zone: the next tick, and the latest one.

cronsim matches wall-clock times. Placing them on the time line is done here, because its own
handling of clock changes differs between five and six fields, and between the two directions.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from iii_pgqueue.errors import InvalidInput

_Direction = Literal[1, -1]

_SECOND = timedelta(seconds=1)
_DAY = timedelta(days=1)  # no zone changes its clocks twice in one
_YEARS = range(1970, 2200)
_ALIASES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * SUN",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_WEEKDAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE", "JULY", "AUGUST"),
    *("SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)


class Cron:
    """Five fields, six with seconds first, seven ending in a year, or an alias such as `@daily`.

    As in Debian's cron, a fixed time of day fires once when the clocks change: at the change if
    it is skipped, the first time if it is repeated. An expression whose minute or hour starts
    with `*` is an interval, and fires whenever the clock shows a match.
    """

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        self.expression, self.timezone = expression, timezone
        self._pattern = _Pattern.parse(expression)
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise InvalidInput(
                f"unknown time zone {timezone!r}; use a name such as 'Europe/Berlin'"
            ) from None

    @classmethod
    def from_iii(cls, expression: str, timezone: str = "UTC") -> Self:
        """As the iii engine reads it: Sunday is 1, and a day must match both of its fields."""
        cron = cls(expression, timezone)
        if len(expression.split()) > 5:  # the engine has no five-field form
            cron._pattern = _Pattern.parse(expression, iii=True)
        return cron

    def __repr__(self) -> str:
        return f"Cron({self.expression!r}, {self.timezone!r})"

    def after(self, moment: datetime) -> datetime | None:
        """The first tick strictly after `moment`, in UTC."""
        moment = _utc(moment)
        if self._pattern.is_interval:
            return self._showing_match(moment + _SECOND, 1)
        wall = self._pattern.nearest(self._furthest_wall(moment) + _SECOND, 1)
        return self._first_reached(wall) if wall else None

    def latest(self, moment: datetime) -> datetime | None:
        """The last tick at or before `moment`, in UTC."""
        moment = _utc(moment)
        if self._pattern.is_interval:
            return self._showing_match(moment, -1)
        wall = self._pattern.nearest(self._furthest_wall(moment), -1)
        return self._first_reached(wall) if wall else None

    def _showing_match(self, moment: datetime, direction: _Direction) -> datetime | None:
        """The nearest instant, from `moment` on, at which the clock shows a match."""
        while wall := self._pattern.nearest(self._wall(moment), direction):
            gap = abs(wall - self._wall(moment))
            reach = moment + direction * min(gap, _DAY)
            if self._offset(reach) != self._offset(moment):
                moment = self._change(moment, reach)
            elif gap <= _DAY:
                return reach
            else:  # stop short, since the offset may be another by then
                moment += direction * max(gap - _DAY, _DAY)
        return None

    def _furthest_wall(self, moment: datetime) -> datetime:
        """The latest time that the clock has shown by `moment`."""
        if moment.astimezone(self._zone).fold:
            moment = self._change(moment, moment - _DAY)
        return self._wall(moment)

    def _first_reached(self, wall: datetime) -> datetime:
        """When the clock first shows `wall`, or jumps over it."""
        moment = wall.replace(tzinfo=self._zone).astimezone(UTC)
        return moment if self._wall(moment) == wall else self._change(moment - _DAY, moment)

    def _change(self, start: datetime, end: datetime) -> datetime:
        """The first second, going from `start` to `end`, that has the offset of `end`."""
        step = _SECOND if end > start else -_SECOND
        seconds, offset = range((end - start) // step), self._offset(end)
        count = bisect_left(seconds, True, key=lambda n: self._offset(start + n * step) == offset)
        return start + count * step

    def _offset(self, moment: datetime) -> timedelta | None:
        return moment.astimezone(self._zone).utcoffset()

    def _wall(self, moment: datetime) -> datetime:
        return moment.astimezone(self._zone).replace(tzinfo=None, fold=0)


@dataclass(frozen=True, slots=True)
class _Pattern:
    """The wall-clock times that an expression matches."""

    fields: list[str]
    years: frozenset[int]
    both_days: bool

    @classmethod
    def parse(cls, expression: str, *, iii: bool = False) -> Self:
        if not isinstance(expression, str):
            raise InvalidInput(f"a cron expression is text, not {type(expression).__name__}")
        text = expression.strip().upper()
        fields = _ALIASES.get(text, text).replace("?", "*").split()
        try:
            if len(fields) not in (5, 6, 7):
                raise ValueError("expected 5, 6 or 7 fields, or an alias such as @daily")
            if len(fields) == 5:
                fields.insert(0, "0")
            years = _years(fields.pop() if len(fields) == 7 else "*")
            fields[4] = _abbreviate(fields[4], _MONTHS)
            fields[5] = _abbreviate(fields[5], _WEEKDAYS)
            if iii:
                fields[5] = _unix_weekdays(fields[5])
            CronSim(" ".join(fields), datetime.now(UTC))
        except (CronSimError, ValueError) as error:
            raise InvalidInput(f"cron expression {expression!r}: {error}") from None
        return cls(fields, years, both_days=iii)

    @property
    def is_interval(self) -> bool:
        return self.fields[1].startswith("*") or self.fields[2].startswith("*")

    def nearest(self, wall: datetime, direction: _Direction) -> datetime | None:
        """The nearest match, from `wall` on."""
        while True:
            ahead = [year for year in self.years if (year - wall.year) * direction >= 0]
            if not ahead:
                return None
            if wall.year not in self.years:
                new_year = min(ahead) if direction == 1 else max(ahead) + 1
                wall = wall.replace(new_year, 1, 1, 0, 0, 0)
                if direction == -1:
                    wall -= _SECOND
            ticks = CronSim(" ".join(self.fields), wall - direction * _SECOND, direction == -1)
            ticks.day_and |= self.both_days
            match = next(ticks, None)
            if match is None or match.year in self.years:
                return match
            wall = match


def _years(text: str) -> frozenset[int]:
    years: set[int] = set()
    for term in text.split(","):
        match = re.fullmatch(r"(?:\*|(\d{4})(?:-(\d{4}))?)(?:/([1-9]\d*))?", term)
        if not match:
            raise ValueError("Bad year")
        first = int(match[1] or _YEARS[0])
        last = int(match[2] or (first if match[1] and not match[3] else _YEARS[-1]))
        if not _YEARS[0] <= first <= last <= _YEARS[-1]:
            raise ValueError(f"Bad year: expected {_YEARS[0]} to {_YEARS[-1]}")
        years.update(range(first, last + 1, int(match[3] or 1)))
    return frozenset(years)


def _abbreviate(text: str, names: tuple[str, ...]) -> str:
    def shorten(word: re.Match[str]) -> str:
        return word[0][:3] if any(name.startswith(word[0]) for name in names) else word[0]

    return re.sub(r"[A-Z]{4,}", shorten, text)


def _unix_weekdays(text: str) -> str:
    def shift(number: re.Match[str]) -> str:
        if not 1 <= int(number[0]) <= 7:
            raise ValueError("iii numbers weekdays from 1 (Sunday) to 7; or write SUN, MON, ...")
        return str(int(number[0]) - 1)

    text = re.sub(r"(?<![/#\d])\d+", shift, text)
    # An open step must end on Saturday, not run on to Unix's second Sunday.
    return re.sub(r"(^|,)(\w+)/", r"\1\2-SAT/", text)


def _utc(moment: datetime) -> datetime:
    if moment.utcoffset() is None:
        raise InvalidInput("a naive datetime is ambiguous; give it a time zone")
    return moment.astimezone(UTC).replace(microsecond=0)
