"""A worker's row in the database, and the connection that its exchanges use.

Threads: the main one until the worker starts, and then only the "exchange" thread.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.attempt.handler import Handler
from iii_pgqueue.codec import dumps
from iii_pgqueue.config import load_config
from iii_pgqueue.db import queues, schema, workers
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.db.workers import Declaration
from iii_pgqueue.errors import UnknownQueue
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.context import CALL_TIMEOUT, WorkerContext
from iii_pgqueue.worker.settings import Settings, new_id

log = logging.getLogger("iii_pgqueue.worker")


class Membership:
    def __init__(self, settings: Settings, context: WorkerContext) -> None:
        self._settings = settings
        self._context = context
        self.connection: Connection | None = None
        self.id = new_id()
        self.epoch: int | None = None
        """None until it is registered."""
        self._former: str | None = None
        self.queues: list[str] = []
        self.handlers: dict[str, Handler] = {}
        """By their place in the registered list, which is how a claim names them."""
        self.version = -1
        self._declared: Declaration | None = None

    @property
    def connected(self) -> Connection:
        assert self.connection is not None
        return self.connection

    def prepare(self) -> None:
        """Check what a mistake in the set-up would break, so that it fails the start."""
        declared = load_config(self._settings.config).queues.values()
        self.connection = Connection(self._settings.url, timeout=CALL_TIMEOUT)
        run(schema.require(self.connection))
        # Only missing queues are added, so that an old pod can't undo a deploy.
        for queue in run(queues.add_missing(self.connection, declared)):
            for key, (stored, wanted) in queue.changes.items():
                log.warning(
                    "queue %s: %s is %s in the database, which is obeyed, and %s in the file; "
                    "`iii-pg migrate` applies the file",
                    *(queue.queue, key, dumps(stored), dumps(wanted)),
                )
        self.join([])
        homes = {handler.queue for handler in self._context.registry.handlers.values()}
        for name in sorted(homes - self._context.group_fields.keys()):
            log.warning("a function is registered on queue %s, which is not declared", dumps(name))
        registry = self._context.registry
        needed = [each.queue() for each in registry.schedules.values()]
        needed += [each.queue for each in registry.subscriptions()]
        for name in [*(self._settings.queues or ()), *needed]:
            if name not in self._context.group_fields:
                run(workers.remove(self.connection, self.id))
                raise UnknownQueue(
                    f"queue {dumps(name)} is not declared: add it to iii-config.yaml and run "
                    "iii-pg migrate"
                )

    def join(self, held: Iterable[Attempt]) -> None:
        """Connect, and agree with the database on which claims are ours."""
        self.connection = self.connection or Connection(self._settings.url, 3, CALL_TIMEOUT)
        if self.epoch is None:
            if self._former is not None:
                # If its row is still there, our heartbeats would keep its claims for ever.
                run(workers.remove(self.connection, self._former))
                self._former = None
            self.refresh(joining=True)
            self.epoch = 0
        else:
            # Sorted, since a job that was freed and claimed again may be here twice.
            keep = dict(sorted((attempt.id, attempt.claim.micros) for attempt in held))
            self.epoch += 1
            run(workers.rejoin(self.connection, self.id, self.epoch, keep))

    def renew(self) -> None:
        """Become a new worker, since the old one was presumed dead."""
        self._former, self.id, self.epoch, self._declared = self.id, new_id(), None, None

    def refresh(self, joining: bool = False) -> None:
        """Learn of new queues, and tell of new functions and schedules."""
        registry, settings = self._context.registry, self._settings
        version, handlers = registry.version, registry.by_number()
        self._context.group_fields = run(queues.group_fields(self.connected))
        served = sorted(set(settings.queues or self._context.group_fields))
        schedules = [] if settings.solo else list(registry.schedules.values())
        declared = Declaration(
            id=self.id,
            supervisor=settings.supervisor,
            name=self._context.worker_name,
            queues=served,
            retry_options=registry.retry_options(),
            functions=[handler.id for handler in handlers.values()],
            schedules=[each.fingerprint for each in schedules],
        )
        if declared != self._declared:
            # Set first: if the answer is lost, the database may know them all the same.
            self.handlers = handlers
            run(workers.declare(self.connected, declared, joining))
        self.queues, self.version, self._declared = served, version, declared
