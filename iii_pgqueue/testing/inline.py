"""A worker that runs in the test's thread and, if it has one, inside the test's transaction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from psycopg.pq import TransactionStatus

from iii_pgqueue.attempt import Attempt, PooledTransaction, Transaction, current, perform
from iii_pgqueue.attempt.attempt import attempts_of
from iii_pgqueue.attempt.connections import JobConnections
from iii_pgqueue.attempt.driver_transaction import DriverTransaction
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.registry import Registry
from iii_pgqueue.client.client import Client
from iii_pgqueue.db import (
    attempts,
    exchange,
    jobs,
    queues,
    session_settings,
    state,
    steps,
    testing,
    workers,
)
from iii_pgqueue.db.call import Call, Executor
from iii_pgqueue.db.drivers import Borrowed, unwrap
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.db.steps import StepCommit
from iii_pgqueue.errors import ConfigError, IIIError, InvalidInput
from iii_pgqueue.sync_async import Op, run
from iii_pgqueue.worker.cursor import Cursor
from iii_pgqueue.worker.settings import new_id


class _OnTestsConnection(DriverTransaction):
    """A job's transaction on the only connection that the test has."""

    def __init__(self, driver: Any, owner: object, deferred: list[Call]) -> None:
        super().__init__(driver, owner)
        self._deferred = deferred

    def _ours(self, call: Call) -> list[Call | str]:
        *before, _ = super()._ours(call)
        return [*before, *self._deferred, call]

    def commit_and_go_on(self, last: Call) -> Op[None]:
        yield from super().commit_and_go_on(last)
        self._deferred.clear()


class _Savepoint(_OnTestsConnection):
    """A job's transaction inside the test's own."""

    # A commit would check deferred constraints. The rollback leaves them deferred.
    _RELEASE = (
        "savepoint iii_check; set constraints all immediate; rollback to iii_check; release iii_job"
    )

    def _start(self) -> str:
        return "savepoint iii_job"

    def _commit(self, last: Call) -> Op[object]:
        old = session_settings.restore(self._old_settings, local=True)
        yield from self._send([*self._ours(last), self._RELEASE, *old])
        self._give_back()
        return None

    def commit_and_go_on(self, last: Call) -> Op[None]:
        old = session_settings.restore(self._old_settings, local=True)
        yield from self._guarding(
            self._send([*self._ours(last), self._RELEASE, *old, self._start()])
        )
        self._deferred.clear()

    def roll_back_and_go_on(self) -> Op[None]:
        yield from self._send(["rollback to iii_job"])

    def _undo(self) -> Op[None]:
        yield from self._send(["rollback to iii_job", "release iii_job"])


class InlineWorker:
    """It is also its attempts' `AttemptContext`."""

    worker_name = "drain"
    stopping = False
    resources: Any = None

    def __init__(self, client: Client, connection: object) -> None:
        if current.get() is not None:
            raise InvalidInput("drain can't be called from a handler")
        self.registry: Registry = client.internals.registry
        self.group_fields: Mapping[str, str | None] = {}
        self.caller: Context | None = copy_context()
        self.connections = JobConnections()
        self._id = new_id()
        self._handlers = self.registry.by_number()
        self._lasting: list[Call] = []
        self._router = client.internals.router
        self._owner: object = None
        self._driver: Any = None
        target = self._router.target(connection)
        self._source = target.connection if isinstance(target, Borrowed) else None
        if self._source is not None:
            # The driver's own connection, which unlike a framework's serves any thread.
            self._owner, self._driver = unwrap(self._source)
            self._on_session("flush")
            target = Borrowed(self._driver)
        self._target: Executor = target
        self.url = ""
        with suppress(ConfigError):
            self.url = self._router.pool.url

    def call(self, call: Call) -> Op[str | None]:
        attempt = current.get()
        if self._driver and attempt and attempt.transaction and attempts.outlives_its_attempt(call):
            # Sent now, it would share the fate of the job's transaction, and count as its effect.
            self._lasting.append(call)
            return None
        if attempts.outlives_its_attempt(call):
            return (yield from self._in_savepoint(call))
        return (yield from self._target.call(call))

    def commit_steps(self, commit: StepCommit) -> Op[object]:
        return self.call(steps.commit_call([commit]))

    def connect(self, attempt: Attempt, transaction: Transaction) -> Op[None]:
        return transaction.connect()

    def read(self, key: state.StateKey) -> Op[str | None]:
        return (yield from state.read(self, [key]))[0]

    def transaction(self, attempt: Attempt) -> Transaction:
        if self._driver is None:
            return self.registry.integration.transaction(attempt) or PooledTransaction(
                self._router.pool
            )
        idle = self._driver.info.transaction_status == TransactionStatus.IDLE
        return (_OnTestsConnection if idle else _Savepoint)(
            self._driver, self._owner, self._lasting
        )

    def drain(self, scheduled: bool, raise_errors: bool, max_jobs: int) -> list[JobRecord]:
        ran: list[str] = []
        snoozed: set[str] = set()
        self._register()
        try:
            for attempt in self._attempts(scheduled, snoozed):
                if len(ran) >= max_jobs:
                    raise IIIError(
                        f"drain ran {max_jobs} jobs, and {attempt.handler.id!r} is due again: "
                        "jobs may be enqueuing each other for ever; if not, raise max_jobs"
                    )
                ran.append(attempt.id)
                self._perform(attempt)
                outcome = attempt.failure.outcome if attempt.failure else None
                (snoozed.add if outcome == "snoozed" else snoozed.discard)(attempt.id)
                if raise_errors and attempt.error and outcome not in ("snoozed", "released"):
                    raise attempt.error
        finally:
            run(workers.remove(self, self._id))
            self._on_session("expire_all")
        found = (run(jobs.find(self, receipt)) for receipt in dict.fromkeys(ran))
        return [job for job in found if job is not None]

    def _on_session(self, method: str) -> None:
        """A SQLAlchemy session must show the jobs its changes, and then see theirs."""
        if hasattr(self._source, "expire_all"):
            getattr(self._source, method)()

    def _register(self) -> None:
        self.group_fields = run(queues.group_fields(self))
        functions = [handler.id for handler in self._handlers.values()]
        me = workers.Declaration(
            self._id,
            self._id,
            self.worker_name,
            list(self.group_fields),
            functions,
            retry_options=self.registry.retry_options(),
        )
        run(workers.declare(self, me, joining=True))

    def _attempts(self, scheduled: bool, snoozed: set[str]) -> Iterator[Attempt]:
        while True:
            claims = map(self._claim, run(testing.queues_with_work(self, self._id)))
            if attempt := next(filter(None, claims), None):
                yield attempt
            elif not run(testing.skip_wait(self, self._id, scheduled, snoozed)):
                return

    def _claim(self, queue: str) -> Attempt | None:
        want = exchange.Want(queue, 0, 1, 0, *Cursor().positions(), suspects_only=False)
        while True:
            claim = run(testing.claim(self, self._id, want))
            if claim.jobs:
                return attempts_of(claim, self, self._handlers, timed=False)[0]
            # `last` with no jobs: the one that was due had expired, or was put off.
            if claim.resume is None and claim.last is None:
                return None

    def _in_savepoint(self, call: Call) -> Op[str | None]:
        """A call that is refused must not abort the test's transaction."""
        if self._driver is None or self._driver.info.transaction_status == TransactionStatus.IDLE:
            return (yield from self._target.call(call))
        with self._driver.cursor() as cursor:
            cursor.execute("savepoint iii_call")
            try:
                return (yield from self._target.call(call))
            except Exception:
                cursor.execute("rollback to iii_call")
                raise
            finally:
                cursor.execute("release iii_call")

    def _perform(self, attempt: Attempt) -> None:
        self._lasting.clear()
        # An empty context, as in a worker, so that a handler can't lean on the test's.
        Context().run(run, perform(attempt, self.registry))
        if attempt.state == "recorded":
            return
        if attempt.commits_effects:
            try:
                run(self._in_savepoint(attempt.ending_call()))
                return
            except IIIError as error:  # such as a child that could never start
                attempt.error, attempt.failure = error, failure_of(attempt, error)
        assert attempt.failure is not None
        if self._driver is not None and attempt.transaction and attempt.revoked is None:
            for call in self._lasting:
                run(self._target.call(call))
        failure = attempt.failure
        if failure.outcome != "snoozed":
            failure = failure._replace(seconds=0.0)
        run(attempts.end(self, attempt.attempt_id, failure))
        if isinstance(attempt.error, KeyboardInterrupt):
            raise attempt.error
