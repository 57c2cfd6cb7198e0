"""Stores the subscriptions that a worker declares and the database lacks.

It changes none, so that an old pod can't undo a deploy. Threads: those of the scheduler.
"""

from __future__ import annotations

import logging

from iii_pgqueue.attempt.declarations import Subscriber
from iii_pgqueue.db import topics
from iii_pgqueue.errors import DatabaseUnavailable, IIIError
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.service import ThrottledLog

log = logging.getLogger("iii_pgqueue.worker")


class Subscriptions:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._stored: set[Subscriber] = set()
        self._error_log = ThrottledLog("subscriptions")

    def store_new(self) -> None:
        new = [each for each in self._context.registry.subscribers() if each not in self._stored]
        if not new:
            return
        try:
            wanted = [each.subscription() for each in new]
            differences = run(topics.store(self._context, wanted, apply=False))
        except DatabaseUnavailable:
            raise
        except IIIError as error:  # schedules must go on
            self._error_log.add(error)
            return
        self._stored.update(new)
        for each in differences:
            log.log(logging.INFO if each.state == "added" else logging.WARNING, "%s", each)
