"""`iii_pgqueue.testing`, and the hooks as a test sees them."""

import contextvars
import subprocess
import sys
from datetime import date

import pytest
from psycopg import IsolationLevel

from iii_pgqueue import IIIError, InvalidInput, Reject, Snooze, current_job
from iii_pgqueue.testing import drain, enqueued, reset


@pytest.fixture(params=["no connection", "in a transaction", "serializable", "autocommit"])
def connection(request, db):
    if request.param == "no connection":
        yield None
        return
    with db.connect(autocommit=request.param == "autocommit") as connection:
        if request.param == "serializable":
            connection.isolation_level = IsolationLevel.SERIALIZABLE
        yield connection


def test_enqueued_lists_what_waits_as_the_codec_stored_it(iii, connection):
    for function_id, delay in [("a", 60), ("b", None), ("a", None)]:
        iii.enqueue(
            function_id, date(2030, 1, 2), queue="default", delay=delay, connection=connection
        )
    jobs = enqueued(iii, "a", connection=connection)
    assert [(job.status, job.payload) for job in jobs] == [
        ("scheduled", "2030-01-02"),
        ("queued", "2030-01-02"),
    ]
    assert drain(iii, connection=connection) == []
    assert len(enqueued(iii, connection=connection)) == 3


def test_drain_skips_backoff_and_keeps_groups_in_order(iii, db, connection):
    db.declare(q={"type": "fifo", "backoff_ms": 10**6, "rate_limit": "1/h"})
    runs, charges = [], []

    @iii.function("step", queue="q")
    async def step(n):
        job = current_job()
        runs.append((n, job.last_progress))
        await iii.state.update_async("s", "k", [{"type": "append", "path": "l", "value": n}])
        await job.once_async("charge", lambda: charges.append(n))
        await job.progress_async(job.attempt)
        assert n != 1 or job.attempt == 3

    step.enqueue_many([1, 2], connection=connection)
    jobs = drain(iii, connection=connection, raise_errors=False)
    assert [(job.status, job.attempt) for job in jobs] == [("completed", 3), ("completed", 1)]
    assert (runs, charges) == ([(1, None), (1, 1), (1, 2), (2, None)], [1, 2])
    assert iii.state.get("s", "k", connection=connection) == {"l": [1, 2]}
    assert db.count("iii.workers") == 0


def test_drain_raises_the_handlers_own_error_once_it_is_recorded(iii, connection):
    @iii.function("reject")
    def reject(_):
        raise Reject("no")

    receipt = reject.enqueue(None, connection=connection)
    with pytest.raises(Reject):
        drain(iii, connection=connection)
    assert iii.job(receipt, connection=connection).status == "dead"


def test_delayed_and_snoozed_jobs_run_only_when_asked(iii, connection):
    runs = []

    @iii.function("nap")
    def nap(name):
        runs.append(name)
        if runs == ["now"]:
            raise ValueError
        if runs == ["now", "now"]:
            raise Snooze(30, whole_queue=True)

    for name, delay in [("last", 120), ("next", 60), ("now", None)]:
        nap.enqueue(name, delay=delay, connection=connection)
    drain(iii, connection=connection, raise_errors=False)
    assert runs == ["now", "now"]
    drain(iii, connection=connection, scheduled=True)
    assert runs[2:] == ["now", "next", "last"]


def test_drain_stops_jobs_that_enqueue_each_other_for_ever(iii, connection):
    again = iii.function("again")(lambda n: again.enqueue(n + 1))
    again.enqueue(0, connection=connection)
    with pytest.raises(IIIError, match="ran 5 jobs, and 'again' is due again"):
        drain(iii, connection=connection, max_jobs=5)
    assert [(job.payload, job.attempt) for job in enqueued(iii, connection=connection)] == [(5, 0)]


def test_a_handler_cannot_commit_the_tests_transaction(iii, db):
    commit = iii.function("commit")(lambda _: current_job().connection.commit())
    with db.connect() as connection:
        commit.enqueue(None, connection=connection)
        with pytest.raises(IIIError, match="may not commit"):
            drain(iii, connection=connection)
        assert db.count("iii.job_status") == 0


def test_a_handler_cannot_drain(iii):
    iii.function("nest")(lambda _: drain(iii)).enqueue(None)
    with pytest.raises(InvalidInput, match="from a handler"):
        drain(iii)


def test_hooks_carry_context_to_a_job_and_no_further(iii):
    tenant = contextvars.ContextVar("tenant", default=None)

    @iii.on_enqueue
    def remember(request):
        if tenant.get():
            request.metadata["tenant"] = tenant.get()

    @iii.around_job
    def restore(job):
        if "tenant" in job.metadata:
            tenant.set(job.metadata["tenant"])
        yield

    whose = iii.function("whose")(lambda _: tenant.get())

    def scenario():
        whose.enqueue(None)
        tenant.set("a")
        whose.enqueue(None, priority=1)
        return drain(iii)

    assert [job.result for job in contextvars.Context().run(scenario)] == ["a", None]


def test_reset_empties_all_but_the_queues(iii, db):
    db.declare(q={"type": "fifo", "max_retries": 1, "on_dead_letter": "hold"})
    divide = iii.function("divide", queue="q")(lambda n: current_job().once("s", lambda: n) and 1)
    fail = iii.function("fail", queue="q")(lambda n: current_job().once("s", int) / 0)
    divide.enqueue(1)
    fail.enqueue(None)
    divide.enqueue(2, dedupe_key="k")
    iii.state.set("s", "k", 1)
    drain(iii, raise_errors=False)
    db.rows("update iii.queues set paused = true")

    reset(iii)
    tables = db.column("select tablename from pg_tables where schemaname = 'iii'")
    left = {table for table in tables if db.count(f"iii.{table}")}
    assert left == {"queues", "alembic_version", "_slot_holders"}
    assert db.count("iii.queues where not paused") == 2


def test_the_core_and_the_pytest_plugin_import_no_framework():
    script = "import sys, iii_pgqueue.testing.plugin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"django", "flask", "sqlalchemy", "alembic"} & set(modules)
