"""A worker's row in the database, and the connection that its exchanges use."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterable
from dataclasses import asdict

from iii_pgqueue.attempt import Attempt
from iii_pgqueue.codec import decode, dumps
from iii_pgqueue.config import load_config
from iii_pgqueue.errors import UnknownQueue
from iii_pgqueue.registry import Handler
from iii_pgqueue.steps import run
from iii_pgqueue.store import schema
from iii_pgqueue.store.call import Call, os_user
from iii_pgqueue.store.link import Link
from iii_pgqueue.worker.desk import CALL_TIMEOUT, WorkerDesk
from iii_pgqueue.worker.settings import Settings, new_id

log = logging.getLogger("iii_pgqueue.worker")


class Membership:
    def __init__(self, settings: Settings, desk: WorkerDesk) -> None:
        self._settings = settings
        self._desk = desk
        self.link: Link | None = None
        self.id = new_id()
        self.epoch: str | None = None
        """None until it is registered."""
        self._former: str | None = None
        self.queues: list[str] = []
        self.handlers: dict[str, Handler] = {}
        """By their place in the registered list, which is how a claim names them."""
        self.version = -1
        self._declared = ""

    def call(self, call: Call) -> str | None:
        assert self.link is not None
        return run(self.link.call(call, CALL_TIMEOUT))

    def prepare(self) -> None:
        """Check what a mistake in the set-up would break, so that it fails the start."""
        queues = [asdict(queue) for queue in load_config(self._settings.config).queues.values()]
        self.link = Link(self._settings.url)
        run(schema.require(self.link))
        # Only missing queues are added, so that an old pod can't undo a deploy.
        for queue in decode(self.call(Call("_configure", dumps(queues), os_user(), "add"))):
            for key, (stored, wanted) in queue["changes"].items():
                log.warning(
                    "queue %s: %s is %s in the database, which is obeyed, and %s in the file; "
                    "`iii-pg migrate` applies the file",
                    *(queue["queue"], key, dumps(stored), dumps(wanted)),
                )
        self.join([])
        homes = {handler.queue for handler in self._desk.registry.handlers.values()}
        for name in sorted(homes - self._desk.group_fields.keys()):
            log.warning("a function is registered on queue %s, which is not declared", dumps(name))
        schedules = self._desk.registry.schedules.values()
        for name in [*(self._settings.queues or ()), *(each.queue() for each in schedules)]:
            if name not in self._desk.group_fields:
                self.call(Call("_retire", self.id, None))
                raise UnknownQueue(
                    f"queue {dumps(name)} is not declared: add it to iii-config.yaml and run "
                    "iii-pg migrate"
                )

    def join(self, held: Iterable[Attempt]) -> None:
        """Connect, and agree with the database on which claims are ours."""
        self.link = self.link or Link(self._settings.url, connect_timeout=3)
        if self.epoch is None:
            if self._former is not None:
                # If its row is still there, our heartbeats would keep its claims for ever.
                self.call(Call("_retire", self._former, None))
                self._former = None
            self.refresh("_register")
            self.epoch = "0"
        else:
            # Sorted, since a job that was freed and claimed again may be here twice.
            keep = dict(sorted((attempt.id, attempt.claim.micros) for attempt in held))
            self.epoch = str(int(self.epoch) + 1)
            self.call(Call("_rejoin", self.id, self.epoch, dumps(keep)))

    def renew(self) -> None:
        """Become a new worker, since the old one was presumed dead."""
        self._former, self.id, self.epoch, self._declared = self.id, new_id(), None, ""

    def refresh(self, routine: str = "_redeclare") -> None:
        """Learn of new queues, and tell of new functions and schedules."""
        registry, settings = self._desk.registry, self._settings
        version, handlers = registry.version, list(registry.handlers.values())
        self._desk.group_fields = decode(self.call(Call("_group_fields")))
        queues = sorted(set(settings.queues or self._desk.group_fields))
        declared = dumps(
            {
                "id": self.id,
                "keeper": settings.keeper,
                "name": self._desk.worker_name,
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "queues": queues,
                "functions": [handler.id for handler in handlers],
                "schedules": [] if settings.solo else list(registry.schedules),
            }
        )
        if declared != self._declared:
            # Set first: if the answer is lost, the database may know them all the same.
            self.handlers = {str(place): each for place, each in enumerate(handlers, 1)}
            self.call(Call(routine, declared))
        self.queues, self.version, self._declared = queues, version, declared
