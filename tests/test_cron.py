import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from iii_pgqueue.cron import Cron
from iii_pgqueue.errors import InvalidInput

SECOND, MINUTE, DAY = timedelta(seconds=1), timedelta(minutes=1), timedelta(days=1)
CLOCK_CHANGES = [
    ("Europe/Berlin", "2026-03-29"),
    ("Europe/Berlin", "2026-10-25"),
    ("America/New_York", "2026-03-08"),
    ("America/New_York", "2026-11-01"),
    ("Australia/Lord_Howe", "2026-04-05"),  # by half an hour
    ("Australia/Lord_Howe", "2026-10-04"),
    ("America/Havana", "2026-03-08"),  # at midnight
    ("America/Havana", "2026-11-01"),
]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks(cron, start, end):
    found = []
    while (start := cron.after(start)) < end:
        found.append(start)
    return found


@pytest.mark.parametrize(
    ("expression", "latest", "after"),
    [
        ("*/15 * * * *", "2026-06-10 12:00", "2026-06-10 12:15"),
        ("*/10 * * * * *", "2026-06-10 12:00", "2026-06-10 12:00:10"),
        ("@daily", "2026-06-10", "2026-06-11"),
        ("@weekly", "2026-06-07", "2026-06-14"),
        ("0 9 * * 1", "2026-06-08 09:00", "2026-06-15 09:00"),
        ("0 0 9 ? June Monday", "2026-06-08 09:00", "2026-06-15 09:00"),
        ("0 0 29 2 *", "2024-02-29", "2028-02-29"),
        ("0 0 0 1 1 * 1971,2150", "1971-01-01", "2150-01-01"),
        ("0 0 0 1 1 * 2020/4", "2024-01-01", "2028-01-01"),
        ("* * * * * * 2020-2022", "2022-12-31 23:59:59", None),
        ("* * * * * * 2190", None, "2190-01-01"),
    ],
)
def test_ticks_around_a_moment(expression, latest, after):
    cron, moment = Cron(expression), utc("2026-06-10 12:00:00.5")
    assert cron.latest(moment) == (latest and utc(latest))
    assert cron.after(moment) == (after and utc(after))


@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
@pytest.mark.parametrize("expression", ["30 2 * * *", "30 1 * * *", "15 30 2 * * *", "@daily"])
def test_a_daily_time_fires_once_on_a_clock_change_day(zone, day, expression):
    found = ticks(Cron(expression, zone), utc(day) - 2 * DAY, utc(day) + 3 * DAY)
    days = [tick.astimezone(ZoneInfo(zone)).date() for tick in found]
    assert days == [days[0] + n * DAY for n in range(len(days))]
    assert utc(day).date() in days


@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
def test_both_directions_agree_with_watching_the_clock(zone, day):
    rng = random.Random(zone + day)
    moments = [utc(day) - 2 * DAY + n * MINUTE for n in range(5 * 1440)]
    walls = [moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for moment in moments]
    for _ in range(12):
        minutes, hours = rng.sample(range(0, 60, 5), 2), rng.sample([0, 1, 2, 3, 23], 2)
        minute, hour = (",".join(map(str, values)) for values in (minutes, hours))
        kind = rng.choice(["fixed", "any hour", "any minute"])
        if kind == "any hour":
            hour, hours = "*", range(24)
        elif kind == "any minute":
            minute, minutes = "*/20", range(0, 60, 20)
        expected, furthest = [], walls[0]
        for moment, wall in zip(moments[1:], walls[1:], strict=True):
            newly_reached = [
                furthest + (n + 1) * MINUTE for n in range((wall - furthest) // MINUTE)
            ]
            furthest = max(furthest, wall)
            shown = newly_reached if kind == "fixed" else [wall]
            if any(time.minute in minutes and time.hour in hours for time in shown):
                expected.append(moment)

        cron = Cron(f"{minute} {hour} * * *", zone)
        assert ticks(cron, moments[0], moments[-1] + SECOND) == expected, cron
        for tick, following in pairwise(expected):
            for probe in (tick, tick + (following - tick) * rng.random(), following - SECOND):
                assert (cron.latest(probe), cron.after(probe)) == (tick, following), (cron, probe)


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ("* * 1", [7, 14]),
        ("* * 7", [6, 13]),
        ("* * 2-3", [1, 2, 8, 9]),
        ("* * 2/3", [1, 4, 8, 11]),
        ("* * Sun", [7, 14]),
        ("1-7 * MON", [1]),
    ],
)
def test_iii_counts_from_sunday_and_needs_both_day_fields(days, expected):
    found = ticks(Cron.from_iii(f"0 0 9 {days} *"), utc("2026-06-01"), utc("2026-06-15"))
    assert [tick.day for tick in found] == expected


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cron("* * *"), "5, 6 or 7 fields"),
        (lambda: Cron("@reboot"), "alias"),
        (lambda: Cron("61 * * * *"), "minute"),
        (lambda: Cron("0 0 30 2 *"), "day-of-month"),
        (lambda: Cron("0 0 0 * * * 26"), "year"),
        (lambda: Cron(5), "text"),
        (lambda: Cron("@daily", "Mars/Olympus"), "time zone"),
        (lambda: Cron.from_iii("0 0 0 * * 0"), "Sunday"),
        (lambda: Cron("@daily").after(datetime.fromisoformat("2026-01-01")), "naive"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()
