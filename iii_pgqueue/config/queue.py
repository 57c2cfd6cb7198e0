"""One queue's settings: their defaults, and the values that each may take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from iii_pgqueue.config.document import expand, within
from iii_pgqueue.errors import ConfigError

_INT4 = 2**31 - 1
_CENTURY_DAYS = 36_525
_CENTURY_MS = _CENTURY_DAYS * 86_400_000
_NAME_BYTES = 512
_RATE_UNITS = {
    **dict.fromkeys(("s", "sec", "second"), "s"),
    **dict.fromkeys(("m", "min", "minute"), "min"),
    **dict.fromkeys(("h", "hr", "hour"), "h"),
}


@dataclass(frozen=True, slots=True)
class QueueConfig:
    """A row of `iii.queues`, as the configuration wants it."""

    name: str
    type: Literal["standard", "fifo"] = "standard"
    message_group_field: str | None = None
    concurrency: int = 10
    max_retries: int = 3
    backoff_ms: int = 1000
    backoff_multiplier: float = 2.0
    max_backoff_ms: int = 3_600_000
    timeout_ms: int | None = 1_800_000
    poll_interval_ms: int = 1000
    on_dead_letter: Literal["continue", "hold"] = "continue"
    dead_letter_function: str | None = None
    rate_limit: str | None = None
    keep_completed_days: int | None = 30
    priority_field: str | None = None
    max_priority: int | None = None
    group_concurrency: int | None = None
    group_rate_limit: str | None = None


def parse_queue(name: str, settings: object) -> QueueConfig:
    if not isinstance(settings, Mapping | None):
        raise ConfigError("expected indented settings such as `concurrency: 10`")
    values: dict[str, Any] = {}
    for key, value in (settings or {}).items():
        if key not in _PARSERS:
            raise ConfigError(f"unknown key {key!r}; did you mean {_nearest(key, _PARSERS)!r}?")
        with within(key):
            values[key] = _PARSERS[key](expand(value))

    values.pop("redeliver_on_engine_restart", None)  # the engine's; here no job is ever lost
    if "fifo" in values:
        implied = "fifo" if values.pop("fifo") else "standard"
        if values.setdefault("type", implied) != implied:
            raise ConfigError(f"`fifo` contradicts `type: {values['type']}`")
    fifo = values.get("type") == "fifo"
    if not fifo and values.get("on_dead_letter") == "hold":
        raise ConfigError("on_dead_letter: `hold` stops a group, so it needs `type: fifo`")
    if fifo and values.get("group_concurrency") not in (None, 1):
        raise ConfigError(
            "group_concurrency: a FIFO group runs one job at a time; remove this, or `type: fifo`"
        )
    return QueueConfig(name, **values)


def parse_name(value: object) -> str:
    if type(value) is int:
        value = str(value)
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"expected a name, not {_shown(value)}")
    if re.search("[\0\ud800-\udfff]", value):
        raise ConfigError("a name can't hold NUL or a lone surrogate")
    if len(value.encode()) > _NAME_BYTES:
        raise ConfigError(f"a name can't be longer than {_NAME_BYTES} bytes")
    return value


def _number(kind: type[int | float], low: int, high: int) -> Callable[[object], float]:
    def parse(value: object) -> float:
        with suppress(ValueError):
            number = float(str(value))
            # Whoever writes `1.000` may mean a thousand.
            whole = number.is_integer() and not re.search(r"\.\d{3}", str(value))
            if low <= number <= high and (kind is float or whole):
                return kind(number)
        noun = "a whole number" if kind is int else "a number"
        raise ConfigError(f"expected {noun} from {low} to {high}, not {_shown(value)}")

    return parse


def _choice(*options: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word in options:
            return word
        raise ConfigError(
            f"expected {' or '.join(options)}, not {_shown(value)}; "
            f"did you mean {_nearest(word, options)!r}?"
        )

    return parse


def _boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ConfigError(f"expected true or false, not {_shown(value)}")
    return word in ("true", "yes", "on")


def _rate(value: object) -> str:
    match = re.fullmatch(r"\s*(\d{1,10})\s*/\s*([a-z]+)\s*", str(value).lower())
    if not match or match[2] not in _RATE_UNITS or not 1 <= int(match[1]) <= _INT4:
        raise ConfigError(f"expected a rate such as 100/s, 600/min or 5000/h, not {_shown(value)}")
    return f"{int(match[1])}/{_RATE_UNITS[match[2]]}"


def _optional(parse: Callable[[object], object]) -> Callable[[object], object]:
    # The text forms are what `${VAR:}` and `${VAR:null}` expand to.
    return lambda value: None if value in (None, "", "null") else parse(value)


def _nearest(word: object, options: Iterable[str]) -> str:
    return get_close_matches(str(word).lower(), list(options), n=1, cutoff=0)[0]


def _shown(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return "null" if value is None else f"{value!r:.60}"


_PARSERS: dict[str, Callable[[object], object]] = {
    "type": _choice("standard", "fifo"),
    "fifo": _boolean,
    "message_group_field": _optional(parse_name),
    "concurrency": _number(int, 1, _INT4),
    "max_retries": _number(int, 0, _INT4),
    "backoff_ms": _number(int, 0, _CENTURY_MS),
    "backoff_multiplier": _number(float, 1, 1000),
    "max_backoff_ms": _number(int, 0, _CENTURY_MS),
    "timeout_ms": _optional(_number(int, 1, _CENTURY_MS)),
    "poll_interval_ms": _number(int, 1, _CENTURY_MS),
    "on_dead_letter": _choice("continue", "hold"),
    "dead_letter_function": _optional(parse_name),
    "rate_limit": _optional(_rate),
    "keep_completed_days": _optional(_number(int, 0, _CENTURY_DAYS)),
    "priority_field": _optional(parse_name),
    "max_priority": _optional(_number(int, 0, _INT4)),
    "group_concurrency": _optional(_number(int, 1, _INT4)),
    "group_rate_limit": _optional(_rate),
    "redeliver_on_engine_restart": _boolean,
}
