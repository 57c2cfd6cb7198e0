"""Connection pools, the registry and batched state reads, shared by running jobs.

Threads: any handler may call it. The "reads" and "steps" threads send what has queued up.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from contextvars import Context
from functools import partial
from typing import Any

from iii_pgqueue.attempt import Attempt, PooledTransaction, Transaction
from iii_pgqueue.attempt.connections import JobConnections, NeedsConnection
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.db import state, steps
from iii_pgqueue.db.call import Call
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.state import StateKey
from iii_pgqueue.db.steps import StepCommit
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import Op
from iii_pgqueue.worker.batcher import Batcher
from iii_pgqueue.worker.service import ThrottledLog, one_line

CALL_TIMEOUT = 15.0
# Short, since one attempt's locked key would hold up every step in the batch.
_SHARED_LOCK_WAIT_MS = 20


class WorkerContext:
    caller: Context | None = None
    resources: Any = None

    def __init__(self, url: str, registry: Registry, worker_name: str) -> None:
        self.url = url
        self.registry = registry
        self.worker_name = worker_name
        self.stopping = False
        self.queues_served = 1
        self.group_fields: Mapping[str, str | None] = {}
        self.pool = Pool(url, limit=4, timeout=CALL_TIMEOUT, keep=1)
        self.connections = JobConnections()
        self.pool_turns = JobConnections(self.pool.limit - 1)
        self.transactions = Pool(url, sys.maxsize, retried=True)  # `connections` is its limit
        self._connected = 0
        self._counting = threading.Lock()
        self._refusals = ThrottledLog("a job's connection was refused")
        self.reads = Batcher[StateKey, str | None]("reads", partial(state.read, self.pool))
        self.steps = Batcher[StepCommit, None]("steps", self._commit_together)

    def call(self, call: Call) -> Op[str | None]:
        return self.pool.call(call)

    def call_for(self, attempt: Attempt, call: Call) -> Op[str | None]:
        yield from self.pool_turns.take(attempt)
        try:
            return (yield from self.pool.call(call))
        finally:
            self.pool_turns.give_back(attempt)

    def transaction(self, attempt: Attempt) -> Transaction:
        return self.registry.integration.transaction(attempt) or PooledTransaction(
            self.transactions
        )

    def connect(self, attempt: Attempt, user: NeedsConnection) -> Op[None]:
        if (capacity := user.pool_capacity) is not None and self.queues_served > 1:
            # The application's pool can't be overdrawn, so the other queues' ones come out of it.
            shared = capacity - min(self.queues_served - 1, capacity // 2)
            self.connections.limit = min(self.connections.limit, shared)
        yield from self.connections.take(attempt)
        try:
            # A job that has a connection may need one of ours too, for a step or its progress. If
            # the jobs took all that the server allows first, none of them could ever go on.
            yield from self.pool.keep_one_open()
            yield from user.connect()
        except BaseException as error:
            if isinstance(error, DatabaseUnavailable):
                self._refusals.add(error)
                self.connections.refused(one_line(error), self._connected)
            self.connections.give_back(attempt)
            raise
        with self._counting:
            self._connected += 1
        user.on_close = partial(self._disconnected, attempt)

    def _disconnected(self, attempt: Attempt) -> None:
        with self._counting:
            self._connected -= 1
        if self.connections.over:
            self.transactions.close()
        self.connections.give_back(attempt)

    def read(self, key: StateKey) -> Op[str | None]:
        return self.reads.ask(key)

    def commit_steps(self, commit: StepCommit) -> Op[object]:
        return self.steps.ask(commit, commit.effects.size)

    def _commit_together(self, commits: list[StepCommit]) -> Op[list[None]]:
        yield from self.pool.call(steps.commit_call(commits, _SHARED_LOCK_WAIT_MS))
        return [None] * len(commits)
