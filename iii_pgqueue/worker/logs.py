"""Ties log records to their jobs, wherever the application sends them."""

from __future__ import annotations

import logging

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.log import job_fields


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def handlers() -> set[logging.Handler]:
    return {handler for logger in loggers() for handler in logger.handlers}


def tie_to_jobs() -> None:
    """Call it once the application has set up its logging."""
    logging.getLogger("iii_pgqueue.job")  # else only a handler's first `Logger()` would make it
    for logger in loggers():
        if logger.name.partition(".")[0] == "iii_pgqueue":
            # By default, `dictConfig` silences every logger that it doesn't name.
            logger.disabled = False
            logger.addFilter(_name_the_job)
    # Not a record factory: `extra={"queue": ...}` raises if the record has that attribute already.
    for handler in handlers():
        if _add_job_fields not in handler.filters:
            handler.filters.insert(0, _add_job_fields)


def _add_job_fields(record: logging.LogRecord) -> bool:
    for key, value in job_fields(current.get()).items():
        vars(record).setdefault(key, value)
    return True


def _name_the_job(record: logging.LogRecord) -> bool:
    """In our own messages, since the application's format may have no place for it."""
    fields = job_fields(current.get()) | vars(record)
    if "job_id" in fields:
        record.bare_message = text = record.getMessage()
        names = [f"{key}={fields[key]}" for key in ("job_id", "function_id") if key in fields]
        record.msg, record.args = " ".join([text, *names]), ()
    return True
