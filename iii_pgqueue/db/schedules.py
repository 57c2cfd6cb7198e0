"""Schedules' rows: what operators and applications do with them, and how workers fire them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict, Unpack

from iii_pgqueue import codec
from iii_pgqueue.db.call import Executor, array, ask, os_user
from iii_pgqueue.errors import InvalidInput, UnknownQueue
from iii_pgqueue.sync_async import Op

if TYPE_CHECKING:
    from iii_pgqueue.cron import Cron


class Timetable(NamedTuple):
    cron: str
    timezone: str
    iii_trigger: bool = False

    def parse(self) -> Cron:
        return _parse(self)


@lru_cache(maxsize=1024)
def _parse(timetable: Timetable) -> Cron:
    from iii_pgqueue.cron import Cron  # late, since most producers have no use for it

    read = Cron.from_iii if timetable.iii_trigger else Cron
    return read(timetable.cron, timetable.timezone)


class Definition(NamedTuple):
    """A schedule as its author gave it. The payload and the metadata are JSON text."""

    name: str
    timetable: Timetable
    function_id: str
    queue: str | None
    """None in code, for the function's own: that may be registered after its schedule."""
    payload: str
    metadata: str
    settings: str | None
    overlap: bool

    @property
    def fingerprint(self) -> str:
        """Tells one release's declaration from another's."""
        return hashlib.sha256(codec.dumps(self).encode()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class ScheduleRecord:
    """A row of `iii.schedules`."""

    name: str
    cron: str
    timezone: str
    queue: str
    function_id: str
    payload: Any
    paused: bool
    last_tick: datetime | None
    last_job: str | None
    next_tick: datetime | None
    overlap: bool
    stored: bool
    active: bool
    skipped_ticks: int
    last_skipped_tick: datetime | None
    error: str | None

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        values = {field.name: row[field.name] for field in fields(cls)}
        for key in ("last_tick", "next_tick", "last_skipped_tick"):
            values[key] = values[key] and _time(values[key])
        return cls(**values | {"payload": codec.decode(row["payload"])})


class Filter(TypedDict, total=False):
    """A schedule matches if it meets every condition that is given, and not None or empty."""

    name: str | None
    prefix: str | None
    after: str | None  # the last name of the previous page
    troubled: bool  # it should be firing, but has an error or is over a minute late


def page(
    target: Executor, limit: int, *, width: int | None = None, **wanted: Unpack[Filter]
) -> Op[list[dict[str, Any]]]:
    """Rows of `iii.schedules` by name, with `last_status`. Payloads are text, cut to `width`."""
    given = codec.encode({key: value for key, value in wanted.items() if value}, "the filter")
    return ask(target, "_list_schedules", given, limit, width)


def put(target: Executor, definition: Definition) -> Op[None]:
    _check((yield from ask(target, "_put_schedule", _encode(definition, None))))


def declare(target: Executor, definition: Definition, queue: str, starting: bool) -> Op[bool]:
    """Store a schedule that is in code. Returns whether that changed its row."""
    encoded = _encode(definition._replace(queue=queue), definition.fingerprint)
    return bool(_check((yield from ask(target, "_declare_schedule", encoded, starting))))


def set_paused(target: Executor, name: str, paused: bool, actor: str | None = None) -> Op[bool]:
    """Returns whether that changed anything."""
    following = None
    for row in () if paused else (yield from page(target, 1, width=0, name=name)):
        timetable = Timetable(row["cron"], row["timezone"], row["iii_trigger"])
        with suppress(InvalidInput):  # this machine may lack the zone, and a worker checks anyway
            following = timetable.parse().after(datetime.now(UTC))
    moment = following.isoformat() if following else None
    answer = yield from ask(target, "_pause_schedule", name, paused, moment, actor or os_user())
    return bool(_check(answer))


class Run(NamedTuple):
    function_id: str
    receipt: str


def run_now(target: Executor, name: str, actor: str | None = None) -> Op[Run]:
    answer = _check((yield from ask(target, "_run_schedule", name, actor or os_user())))
    return Run(answer["function_id"], answer["job"])


def delete(
    target: Executor, name: str, actor: str | None = None, retired: bool = False
) -> Op[bool]:
    answer = yield from ask(target, "_delete_schedule", name, retired, actor or os_user())
    return bool(_check(answer))


class Due(NamedTuple):
    name: str
    timetable: Timetable
    stored: bool
    since: datetime
    """Only a tick after this may fire."""


class Taken(NamedTuple):
    now: datetime
    """By the database's clock."""
    due: list[Due]
    next: datetime | None
    """When another schedule will be due."""
    missing: list[str]
    """The worker's fingerprints that no row has."""


class Plan(NamedTuple):
    """What a worker worked out for a `Due`."""

    name: str
    since: datetime
    tick: datetime | None = None
    """The one to fire."""
    following: datetime | None = None
    metadata: dict[str, Any] | None = None
    error: str | None = None


class Fired(NamedTuple):
    skipped: dict[str, str]
    """For each schedule, the job that had not ended."""
    failed: dict[str, str]
    """For each schedule, why."""


def take(target: Executor, fingerprints: Iterable[str], limit: int) -> Op[Taken]:
    answer = yield from ask(target, "_take_schedules", array(fingerprints), limit)
    due = [
        Due(
            row["name"],
            Timetable(row["cron"], row["timezone"], row["iii_trigger"]),
            row["stored"],
            _time(row["since"]),
        )
        for row in answer["due"]
    ]
    following = answer["next"] and _time(answer["next"])
    return Taken(_time(answer["now"]), due, following, answer["missing"])


def fire(target: Executor, now: datetime, plans: Sequence[Plan]) -> Op[Fired]:
    encoded = codec.dumps([plan._asdict() for plan in plans])
    answer = yield from ask(target, "_fire_schedules", now.isoformat(), encoded)
    return Fired(answer["skipped"], answer["failed"])


def _encode(definition: Definition, fingerprint: str | None) -> str:
    now = datetime.now(UTC)
    columns = definition._asdict() | definition.timetable._asdict()
    for key in ("timetable", "payload", "metadata"):
        del columns[key]
    following = definition.timetable.parse().after(now)
    plain = codec.dumps(
        columns | {"fingerprint": fingerprint, "since": now, "next_tick": following}
    )
    return (
        f'{plain[:-1]},"payload":{definition.payload},"metadata":{definition.metadata or "null"}}}'
    )


def _check(answer: Any) -> Any:
    if isinstance(answer, dict) and "refused" in answer:
        raise (UnknownQueue if "unknown_queue" in answer else InvalidInput)(answer["refused"])
    return answer


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)
