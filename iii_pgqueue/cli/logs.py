"""A worker's log, as text or as JSON lines."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime
from typing import Any

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.cli.common import printable

_FIELDS = ("job_id", "queue", "function_id", "attempt", "data")


def configure(style: str, level: str) -> None:
    """Log to standard error. Handlers that the application has set up get our records instead."""
    root = logging.getLogger()
    if not root.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Json() if style == "json" else _Text())
        root.addHandler(handler)
        root.setLevel(level.upper())
    logging.getLogger("iii_pgqueue").setLevel(level.upper())


def _context(record: logging.LogRecord) -> dict[str, Any]:
    """Any logger's record is tied to the job that it was written in."""
    own = {key: value for key in _FIELDS if (value := getattr(record, key, None)) is not None}
    return job_fields(current.get()) | own


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str | None:
    return formatter.formatException(record.exc_info) if record.exc_info else record.exc_text


def _json(value: Any) -> str:
    try:
        return json.dumps(value, default=str, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):  # a line must not be lost to its data
        return json.dumps(repr(value))


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = [
            f"{key}={value if isinstance(value, str) and key != 'data' else _json(value)}"
            for key, value in _context(record).items()
        ]
        lines = [" ".join([_time(record), f"{record.levelname:7}", record.getMessage(), *fields])]
        if traceback := _traceback(self, record):
            # Indented, so that an error's text can't pass for a record.
            lines += [f"    {line}" for line in traceback.split("\n")]
        return "\n".join(map(printable, lines))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        } | _context(record)
        if "data" in entry:
            entry["data"] = json.loads(_json(entry["data"]))
        if traceback := _traceback(self, record):
            entry["traceback"] = traceback
        return json.dumps(entry, default=str)
