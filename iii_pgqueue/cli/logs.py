"""A worker's log, as text or as JSON lines."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from logging import BASIC_FORMAT
from logging.handlers import QueueHandler
from typing import Any

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.log import job_fields
from iii_pgqueue.cli.common import printable
from iii_pgqueue.worker import logs

_FIELDS = ("job_id", "queue", "function_id", "attempt", "data")
_SAMPLE = {"name": "name", "levelname": "INFO", "levelno": logging.INFO, "msg": "message"}


class WorkerLog:
    """A record goes to the application's handlers or, if it has none for it, to standard error."""

    def __init__(self, style: str | None, level: str | None) -> None:
        """Each is None unless the command line gave it. It then outranks the application."""
        self._style, self._level = style, level and level.upper()
        self._formatter = _Json() if style == "json" else _Text()
        self._fallback = logging.StreamHandler()
        self._fallback.setFormatter(self._formatter)
        self._fallback.addFilter(self._is_unhandled)

    def install(self) -> None:
        logs.tie_to_jobs()
        for handler in logs.handlers() - {self._fallback}:
            self._adopt(handler)
        root, ours = logging.getLogger(), logging.getLogger("iii_pgqueue")
        if self._level or not root.handlers:
            root.setLevel(self._level or logging.INFO)
        if self._level or not ours.level:
            ours.setLevel(self._level or logging.INFO)
        root.addHandler(self._fallback)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """While the application starts. `basicConfig` does nothing if the root has a handler."""
        logging.getLogger().removeHandler(self._fallback)
        previous, logging.lastResort = logging.lastResort, self._fallback
        try:
            yield
        finally:
            logging.lastResort = previous
            self.install()

    def _adopt(self, handler: logging.Handler) -> None:
        """Only those that write lines. Others, such as Sentry's, take records apart."""
        if not isinstance(handler, logging.StreamHandler | QueueHandler):
            return
        try:
            sample = handler.format(logging.makeLogRecord(_SAMPLE))
        except Exception:  # its format has a field that the sample lacks, such as the job's id
            sample = None
        plain = sample in ("message", "INFO:name:message")  # no format, or `basicConfig`'s own
        console = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
        if self._style or (plain and console):
            handler.setFormatter(self._formatter)
        elif plain and not isinstance(handler.formatter, _WithJob):
            handler.setFormatter(_WithJob("%(message)s" if sample == "message" else BASIC_FORMAT))
        elif sample is None:
            handler.addFilter(_blank_job_fields)

    def _is_unhandled(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for handler in logger.handlers:
                if handler is not self._fallback and _shows(handler, record):
                    return False
            logger = logger.parent if logger.propagate else None
        return True


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    # Django gives its own logger a handler that mails the admins, even if there are none.
    if isinstance(handler, logging.NullHandler) or type(handler).__module__ == "django.utils.log":
        return False
    # The root's handlers are the whole of the application's choice, their levels included.
    if handler in logging.getLogger().handlers:
        return True
    return record.levelno >= handler.level and bool(handler.filter(record))


def _blank_job_fields(record: logging.LogRecord) -> bool:
    for key in ("job_id", "queue", "function_id", "attempt"):
        vars(record).setdefault(key, "-")
    return True


def _message(record: logging.LogRecord) -> str:
    return getattr(record, "bare_message", None) or record.getMessage()


def _context(record: logging.LogRecord) -> dict[str, Any]:
    """Any logger's record is tied to the job that it was written in."""
    own = {key: value for key in _FIELDS if (value := getattr(record, key, None)) is not None}
    return job_fields(current.get()) | {key: value for key, value in own.items() if value != "-"}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str | None:
    return formatter.formatException(record.exc_info) if record.exc_info else record.exc_text


def _json(value: Any) -> str:
    try:
        return json.dumps(value, default=str, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):  # a line must not be lost to its data
        return json.dumps(repr(value))


class _WithJob(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line, job_id = super().formatMessage(record), getattr(record, "job_id", None)
        return line if job_id is None or str(job_id) in line else f"{line} job_id={job_id}"


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = [
            f"{key}={value if isinstance(value, str) and key != 'data' else _json(value)}"
            for key, value in _context(record).items()
        ]
        lines = [" ".join([_time(record), f"{record.levelname:7}", _message(record), *fields])]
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
            "message": _message(record),
        } | _context(record)
        if "data" in entry:
            entry["data"] = json.loads(_json(entry["data"]))
        if traceback := _traceback(self, record):
            entry["traceback"] = traceback
        return json.dumps(entry, default=str)
