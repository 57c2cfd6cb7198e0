"""No run is hidden: a handler runs again only for a spent attempt, or a cause that is recorded."""

import asyncio
import threading

import pytest

from iii_pgqueue import InitOptions, InvalidInput, Snooze, current_job, register_worker
from support import eventually

ADD_ONE = [{"type": "increment", "path": "", "by": 1}]


@pytest.mark.parametrize("where", ["the handler", "a task of its own", "the job's connection"])
def test_a_plain_call_in_an_async_handler_waits_for_a_lock(iii, db, where):
    db.declare(default={"concurrency": 50})
    iii.state.set("s", "k", 0)
    emails = []

    async def count():
        if where == "the job's connection":
            current_job().connection.execute(
                "update iii.state set value = to_jsonb(value::int + 1)"
            )
        else:
            iii.state.update("s", "k", ADD_ONE)

    @iii.function("f")
    async def handler(n):
        emails.append(n)
        await (asyncio.create_task(count()) if where == "a task of its own" else count())
        await asyncio.sleep(0.002)

    handler.enqueue_many(range(200))
    iii.run(burst=True)
    assert (len(emails), iii.state.get("s", "k"), db.count("iii.attempts")) == (200, 200, 200)


def test_a_deadlock_spends_an_attempt(iii, db):
    db.declare(default={"backoff_ms": 0})
    db.rows(f"alter database {db.value('select current_database()')} set deadlock_timeout = 20")
    calls, both = [], asyncio.Barrier(2)

    @iii.function("f")
    async def handler(keys):
        calls.append(keys)
        iii.state.update("s", keys[0], ADD_ONE)
        if current_job().attempt == 1:
            await both.wait()
        iii.state.update("s", keys[1], ADD_ONE)

    handler.enqueue_many(["ab", "ba"])
    iii.run(burst=True)
    assert (len(calls), iii.state.list("s")) == (db.count("iii.attempts"), [2, 2])
    assert "deadlock" in db.value("select error from iii.attempts where outcome = 'failed'")


def test_each_free_rerun_is_recorded_with_its_cause(db, project):
    project.write("""
        @iii.function("f")
        def handler(_):
            runs = len(list(Path().glob("run-*")))
            mark(f"run-{runs}")
            if runs == 0:
                raise Snooze(0)
            if runs == 1:
                current_job().connection.execute("select pg_terminate_backend(pg_backend_pid())")
            if runs == 2:
                os._exit(3)
            if runs == 3:
                pause_until("never")
    """)
    receipt = db.value("select iii.enqueue('default', 'f', '0')")
    worker = project.worker("--grace", "0")
    project.until("run-3")
    worker.terminate()
    worker.wait(30)
    project.burst()
    reruns = db.rows("select cause, attempt, detail from iii.reruns order by started_at")
    assert [row[:2] for row in reruns] == [
        (cause, 1) for cause in ("snoozed", "interrupted", "process_died", "handed_back")
    ]
    assert ("exit status 3" in reruns[2][2], db.outcomes(receipt)) == (True, ["completed"])
    assert len(list(project.folder.glob("run-*"))) == 5


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
@pytest.mark.parametrize("call", ["update", "a buffered write, then the connection", "increment"])
def test_a_roles_timeout_does_not_fail_our_statements(iii, db, setting, call):
    runs = []

    @iii.function("f")
    def handler(_):
        runs.append(1)
        if call == "update":
            iii.state.update("s", "k", ADD_ONE)
        elif call == "increment":
            iii.state.increment("s", "k")
        else:
            iii.state.set("s", "k", 1)
        return current_job().connection.execute(f"show {setting}").fetchone()[0]

    receipt = handler.enqueue(None)
    with db.connect() as holder:
        iii.state.get("s", "k", lock=True, connection=holder)
        db.rows(f"alter database {db.value('select current_database()')} set {setting} = 400")
        iii.start()
        waits = "pg_locks where not granted and waitstart < now() - interval '600 ms'"
        first = eventually(lambda: db.value("select max(waitstart) from pg_locks"))
        eventually(lambda: db.count(waits) or db.count("pg_locks where waitstart > %s", first))
    assert (iii.wait(receipt, 30), runs, iii.state.get("s", "k")) == ("400ms", [1], 1)


@pytest.mark.parametrize(("state", "charges"), [("immediate", 1), ("transactional", 3)])
def test_a_handler_that_was_written_for_iii(db, state, charges, caplog):
    db.declare(default={"backoff_ms": 0})
    iii, made = register_worker(db.url, InitOptions(state=state, config={})), []

    @iii.function("f")
    def handler(_):
        if not iii.state.get("charged", "o-1"):
            made.append(1)
            iii.state.set("charged", "o-1", True)
            iii.enqueue("receipt", None, queue="default")
        assert current_job().attempt == 3

    handler.enqueue(None)
    iii.run(burst=True)
    assert (len(made), db.count("iii.job_status where function_id = 'receipt'")) == (charges, 1)
    undone = 'the write of state key "charged" "o-1", the enqueue of "receipt"'
    told = db.count("iii.attempts where strpos(error, %s) > 0", undone)
    assert told == len([m for m in caplog.messages if undone in m]) == charges - 1


def test_immediate_state_refuses_a_lock_that_would_hold_nothing(db):
    iii = register_worker(db.url, InitOptions(state="immediate", config={}))
    receipt = iii.function("f")(lambda _: iii.state.get("s", "k", lock=True)).enqueue(None)
    db.declare(default={"max_retries": 1})
    iii.run(burst=True)
    assert "would hold nothing" in iii.job(receipt).last_error
    with pytest.raises(InvalidInput, match="transactional"):
        register_worker(db.url, InitOptions(state="at once"))


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("job_writes", ["before the cancel", "after it"])
def test_whoever_cancels_a_running_job_can_go_on_to_its_rows(iii, db, commits, job_writes):
    db.rows("create table orders as select 'new' as status")
    started, cancelled = threading.Event(), threading.Event()

    @iii.function("f")
    def handler(_):
        if job_writes == "after it":
            started.set()
            cancelled.wait(30)
        current_job().connection.execute("update orders set status = 'paid'")
        started.set()
        cancelled.wait(30)

    receipt = handler.enqueue(None)
    iii.start()
    assert started.wait(30)
    with db.connect() as view:
        assert iii.cancel(receipt, running=True, connection=view)
        cancelled.set()
        eventually(lambda: db.count("pg_locks where not granted"))
        view.execute("set local lock_timeout = '10s'; update orders set status = 'cancelled'")
        view.commit() if commits else view.rollback()
    db.until_drained()
    assert (db.outcomes(receipt), db.value("table orders")) == (
        (["cancelled"], "cancelled") if commits else (["completed"], "paid")
    )


def test_a_snooze_inside_a_step_is_no_failure_of_the_step(iii):
    def call():
        if not current_job().last_progress:
            current_job().progress(True)
            raise Snooze(0)
        return "sent"

    @iii.function("f")
    def handler(_):
        try:
            return current_job().once("call", call)
        finally:
            current_job().once("tidy", lambda: None)

    receipt = handler.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == "sent"
