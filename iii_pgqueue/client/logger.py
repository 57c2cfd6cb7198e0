"""iii's `Logger`, on the standard `logging` module."""

from __future__ import annotations

import logging
from typing import Any

from iii_pgqueue.attempt import current
from iii_pgqueue.attempt.log import job_fields


class Logger:
    """Each record has `data` and, in a handler, `job_id`, `queue`, `function_id` and `attempt`."""

    def __init__(self, name: str = "iii_pgqueue.job") -> None:
        self._logger = logging.getLogger(name)

    def debug(self, message: str, data: Any = None) -> None:
        self._log(logging.DEBUG, message, data)

    def info(self, message: str, data: Any = None) -> None:
        self._log(logging.INFO, message, data)

    def warn(self, message: str, data: Any = None) -> None:
        self._log(logging.WARNING, message, data)

    warning = warn

    def error(self, message: str, data: Any = None) -> None:
        self._log(logging.ERROR, message, data)

    def _log(self, level: int, message: str, data: Any) -> None:
        if self._logger.isEnabledFor(level):
            extra = job_fields(current.get()) | {"data": data}
            self._logger.log(level, message, extra=extra, stacklevel=3)
