"""Stores the subscriptions that a worker declares and the database lacks.

It changes none, so that an old pod can't undo a deploy. Threads: those of the scheduler.
"""

from __future__ import annotations

import logging
import time

from iii_pgqueue.db import topics
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import ThrottledLog

_RECHECK_SECONDS = 10.0

log = logging.getLogger("iii_pgqueue.worker")


class Subscriptions:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._stored: set[tuple[str, str]] = set()
        self._recheck_at = 0.0
        self._error_log = ThrottledLog("subscriptions")

    def store_missing(self) -> None:
        """At once for a new declaration, and now and then in case a row was deleted by hand."""
        declared = self._context.registry.subscribers()
        new = {(each.topic, each.function_id) for each in declared} - self._stored
        if not new and time.monotonic() < self._recheck_at:
            return
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        try:
            wanted = [each.subscription() for each in declared]
            differences = run(topics.store(self._context, wanted, apply=False))
        except DatabaseUnavailable:
            raise
        except IIIError as error:  # schedules must go on
            self._error_log.add(error)
            return
        self._stored |= new
        for each in differences:
            if each.state == "added":
                log.info("%s", each)
            elif (each.topic, each.function_id) in new:
                log.warning("%s", each)
