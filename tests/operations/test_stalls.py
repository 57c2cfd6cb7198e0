"""Guarantee 9: a stall says why, and stops no other queue."""

import sys
import threading
import uuid
from collections import Counter
from contextlib import contextmanager

import pytest
from operating import fetch
from psycopg.conninfo import make_conninfo
from werkzeug.test import Client

from iii_pgqueue import current_job, register_worker
from iii_pgqueue.dashboard import Dashboard, Standalone
from iii_pgqueue.db import exchange, workers
from iii_pgqueue.db.connection import Connection
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.operations.doctor import examine
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker import fallback, loop, monitor
from support import Database, eventually, free_port

INCREMENT = [{"type": "increment", "path": "n", "by": 1}]
QUEUE_LOCK = "select pg_advisory_xact_lock(iii._key('queue', %s))"


@pytest.fixture(autouse=True)
def _quick_reports(monkeypatch):
    monkeypatch.setenv("III_LIVENESS_SECONDS", "2")
    monkeypatch.setattr(fallback, "_LOOK_SECONDS", 0.1)
    monkeypatch.setattr(loop, "_WAIT_MS", 200)
    for name, seconds in {
        "STALL": 0.2,
        "_TICK": 0.05,
        "_LOOKUP": 0.1,
        "_LEFT_WAITING": 0.2,
    }.items():
        monkeypatch.setattr(monitor, f"{name}_SECONDS", seconds)


@pytest.fixture
def app(db, tmp_path, monkeypatch):
    """A client that connects as a role of its own, `app.role`."""
    monkeypatch.chdir(tmp_path)
    role = f"app_{uuid.uuid4().hex}"
    db.rows(f"create role {role} login")
    db.rows(f"grant usage on schema iii to {role}")
    db.rows(f"grant all on all tables in schema iii to {role}")
    db.rows(f"grant all on all sequences in schema iii to {role}")
    client = register_worker(make_conninfo(db.url, user=role))
    client.role = role
    yield client
    client.shutdown(grace=0)


@pytest.fixture
def told(cli, caplog):
    """Waits until the log, `jobs show` and `doctor` all say this of a job."""

    def told(receipt, words, level="problem"):
        eventually(lambda: words in caplog.text)
        eventually(lambda: words in " ".join(cli("jobs", "show", receipt).split()))
        eventually(lambda: any(words in each for each in findings(cli, level)))

    return told


def findings(cli, level="problem"):
    return [each.message for each in examine(cli.url, None) if each.level == level]


@contextmanager
def holding(db, statement, *params):
    """An open transaction. Gives the words that name it."""
    with db.connect() as connection:
        connection.execute(statement, params or None)
        yield f"session {connection.info.backend_pid} (postgres)"
        connection.rollback()


def refuse(db, table, code, when="true", event="insert"):
    """Until `drop function refuse cascade`."""
    db.rows(f"""create function refuse() returns trigger language plpgsql as
                $$ begin raise exception 'refused by the test' using errcode = '{code}'; end $$""")
    db.rows(f"""create trigger refuse before {event} on {table} for each row when ({when})
                execute function refuse()""")


def completed(db, receipts):
    query = "iii.job_status where id = any (%s::uuid[]) and status = 'completed'"
    eventually(lambda: db.count(query, list(map(str, receipts))) == len(receipts))


def test_what_latin1_cannot_hold_ends_its_job(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = f"latin1_{uuid.uuid4().hex}"
    create = f"create database {name} template template0 encoding 'LATIN1' locale 'C'"
    Database(cluster.url).rows(create)
    db = Database(cluster.url_for(name))
    migrate(db.url)
    db.declare(default={"max_retries": 1})
    iii = register_worker(db.url)

    @iii.function("f")
    def f(where):
        if where == "error":
            raise ValueError("café — closed")
        if where == "state":
            iii.state.set("s", "k", "—")
        return "—" if where == "result" else "é"

    error, result, state, fine = f.enqueue_many(["error", "result", "state", "fine"])
    iii.run(burst=True)
    errors = dict(db.rows("select id::text, last_error from iii.dead_letters"))
    assert errors.pop(error) == r"ValueError: caf\xe9 \u2014 closed"
    assert errors.keys() == {result, state}
    assert all('no equivalent in encoding "LATIN1"' in each for each in errors.values())
    assert iii.wait(fine) == "é"
    iii.shutdown()


def test_a_failure_that_the_database_refuses_is_recorded_plainly(iii, db):
    db.declare(default={"max_retries": 1})
    refuse(db, "iii._failures", "22023", "new.error like '%Traceback%'")
    receipt = iii.function("f")(lambda _: 1 / 0).enqueue(None)
    iii.run(burst=True)
    assert db.value("select last_error from iii.dead_letters where id = %s", receipt) == (
        "its outcome could not be recorded (refused by the test): "
        "ZeroDivisionError: division by zero"
    )


@pytest.mark.parametrize("code", ["disk_full", "insufficient_privilege"])
def test_a_result_waits_until_it_can_be_recorded(iii, db, told, code):
    db.declare(other={})
    refuse(db, "iii._finished", code, "new.queue = 'default'")
    runs = []

    @iii.function("f")
    def f(name):
        runs.append(name)

    stalled = f.enqueue("stalled", queue="default")
    iii.start()
    told(stalled, "refused by the test")
    completed(db, [f.enqueue("other", queue="other")])
    db.rows("drop function refuse cascade")
    completed(db, [stalled])
    assert runs == ["stalled", "other"]


def test_a_full_disk_spends_no_attempt_of_a_job_with_its_own_transaction(iii, db, caplog):
    refuse(db, "iii._finished", "disk_full")
    receipt = iii.function("f")(lambda _: current_job().connection.closed).enqueue(None)
    iii.start()
    eventually(lambda: db.count("iii.reruns where detail like '%refused by the test%'"))
    db.rows("drop function refuse cascade")
    completed(db, [receipt])
    assert db.outcomes(receipt) == ["completed"]
    assert "refused by the test" in caplog.text


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
def test_a_roles_timeouts_rerun_no_handler(app, db, cli, told, setting):
    db.rows(f"alter role {app.role} set {setting} = '300ms'")
    app.state.set("s", "hot", {"n": 0})
    runs, go = Counter(), threading.Event()

    @app.function("f")
    def f(what):
        job = current_job()
        runs[what] += 1
        if what == "update":
            app.state.update("s", "hot", INCREMENT)
        elif what == "set":
            app.state.set("s", "hot", {"n": 0})
        elif what == "once":
            job.once("charge", lambda: runs.update(["charge"]) or go.wait())
        else:
            job.connection.execute("select")
            go.wait()

    app.start()
    with holding(db, "select from iii.state for update") as holder:
        receipts = f.enqueue_many(["update", "set", "once", "connection"])
        for receipt in receipts[:2]:
            told(receipt, f"that {holder} holds")
    completed(db, receipts[:2])
    with holding(db, "lock iii._jobs in exclusive mode") as holder:
        go.set()
        assert findings(cli) == [f"{holder} has locked iii._jobs"]
    completed(db, receipts)
    assert runs == dict.fromkeys(["update", "set", "once", "charge", "connection"], 1)
    assert db.column("select distinct outcome from iii.attempts") == ["completed"]


def test_jobs_get_on_within_a_roles_connection_limit(app, db, caplog):
    db.declare(default={"concurrency": 20})
    db.rows(f"alter role {app.role} connection limit 10")
    runs, crowded = Counter(), threading.Event()

    @app.function("f")
    def f(n):
        current_job().connection.execute("select")
        runs[n] += 1
        crowded.wait()
        current_job().once("charge", lambda: 1)
        current_job().progress(1)

    with db.connect() as connection:
        receipts = f.enqueue_many(range(30), connection=connection)
    app.start()
    eventually(lambda: "too many connections for role" in caplog.text)
    crowded.set()
    completed(db, receipts)
    assert runs == dict.fromkeys(range(30), 1)


def test_a_job_says_that_its_connection_is_refused(app, db, told):
    go = threading.Event()
    f = app.function("f")(
        lambda _: go.wait() and current_job().connection.execute("select").rowcount
    )
    receipt = f.enqueue(None)
    app.start()
    db.until(receipt, "running")
    eventually(lambda: db.value("select status <> '{}' from iii._heartbeats"))
    db.rows(f"alter role {app.role} nologin")
    go.set()
    told(receipt, "is not permitted to log in")
    db.rows(f"alter role {app.role} login")
    completed(db, [receipt])
    assert db.outcomes(receipt) == ["completed"]


@pytest.mark.parametrize("holder", ["session", "job"])
def test_a_held_key_is_named_and_leaves_other_queues_their_connections(iii, db, cli, told, holder):
    db.declare(hot={"concurrency": 12})
    iii.state.set("s", "hot", {"n": 0})
    count = iii.function("count", queue="hot")(lambda _: iii.state.update("s", "hot", INCREMENT))
    other = iii.function("other")(lambda _: current_job().connection.execute("select").rowcount)
    locked, release = threading.Event(), threading.Event()

    @iii.function("hold", queue="hot")
    def hold(_):
        iii.state.get("s", "hot", lock=True)
        locked.set()
        release.wait()

    iii.start(max_connections=4)
    with holding(db, f"select from iii.state {'for update' * (holder == 'session')}") as name:
        if holder == "job":
            name = f"job {hold.enqueue(None)}"
            assert locked.wait(30)
        receipts = count.enqueue_many(range(13))
        waits = "pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()"
        eventually(lambda: db.count(waits) == 4 - (holder == "job"))
        completed(db, other.enqueue_many(range(5), queue="default"))

        stalls = "select kind, jobs ->> 0 from iii._troubles()"
        jobs = eventually(lambda: len(found := dict(db.rows(stalls))) == 2 and found)
        words = f"waiting for a lock on iii.state that {name} holds"
        told(jobs["lock"], words)
        told(receipts[-1], words)  # which is queued behind them
        told(jobs["pool"], "other jobs hold the 4 that --max-connections", "warning")
        pool = Pool(db.url)
        web = Client(Standalone(Dashboard(lambda: pool), None))
        for page in ("/", "/workers", f"/jobs/{jobs['lock']}"):
            assert name in web.get(page, follow_redirects=True).text
        release.set()
    completed(db, receipts)
    assert iii.state.get("s", "hot") == {"n": 13}
    eventually(lambda: not findings(cli))


def test_steps_that_wait_for_a_key_leave_the_workers_own_connections_to_others(iii, db, told):
    db.declare(hot={"concurrency": 12})
    iii.state.set("s", "hot", 0)

    @iii.function("step", queue="hot")
    def step(n):
        current_job().once("write", lambda: iii.state.set("s", "hot", n) and None)

    read = iii.function("read")(lambda _: iii.state.get("s", "hot"))
    iii.start()
    with holding(db, "select from iii.state for update") as holder:
        receipts = step.enqueue_many(range(12))
        told(receipts[0], f"that {holder} holds")
        waits = "pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()"
        assert max(db.count(waits) for _ in range(10)) <= 3
        completed(db, read.enqueue_many(range(5), queue="default"))
    completed(db, receipts)


def test_a_job_that_waits_for_a_connection_can_be_cancelled(iii, db):
    release = threading.Event()
    f = iii.function("f")(lambda _: current_job().connection and release.wait())
    receipts = f.enqueue_many(range(2))
    iii.start(max_connections=1)
    (waiter,) = eventually(lambda: db.column("select jobs ->> 0 from iii._troubles()"))
    iii.cancel(waiter, running=True)
    db.until(waiter, "cancelled")
    release.set()
    completed(db, set(receipts) - {waiter})


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_a_worker_that_does_not_read_its_claim_holds_no_lock(iii, db, isolation):
    iii.enqueue_many("f", ["x" * 500_000] * 8, queue="default")
    name = db.value("select current_database()")
    db.rows(f"alter database {name} set default_transaction_isolation = '{isolation}'")
    connection = Connection(db.url)
    run(workers.declare(connection, workers.Declaration("1", "1", "w", ["default"], ["f"]), True))
    want = loop.Queue("default").want(8, False, 0)
    call = exchange.exchange(connection, "1", 0, exchange.Report(), [want])
    next(call)  # sent, and then as if a handler had taken the GIL
    eventually(lambda: db.count("pg_stat_activity where wait_event = 'ClientWrite'"))
    assert db.value("select pg_try_advisory_xact_lock(iii._key('queue', 'default'))")
    assert db.count("iii.job_status where status = 'running'") == 8
    call.close()


@pytest.mark.parametrize("fault", ["lock", "error"])
def test_a_queue_that_cannot_be_claimed_from_stops_no_other(iii, db, cli, told, fault):
    db.declare(a={}, broken={}, z={})
    release = threading.Event()
    f = iii.function("f")(lambda wait: wait and release.wait())
    running = f.enqueue(True, queue="broken")
    iii.start()
    db.until(running, "running")
    if fault == "error":
        refuse(db, "iii._jobs", "22000", "new.queue = 'broken'", "update of worker")
    with holding(db, QUEUE_LOCK, "broken" if fault == "lock" else "none") as holder:
        waiting = f.enqueue(False, queue="broken")
        told(
            waiting, f"{holder} has locked the queue" if fault == "lock" else "refused by the test"
        )
        release.set()
        completed(db, [running, *(f.enqueue(False, queue=name) for name in "azaz")])
    db.rows("drop function if exists refuse cascade")
    completed(db, [waiting])
    eventually(lambda: not findings(cli))


def test_a_failure_on_a_locked_row_keeps_no_other_from_being_recorded(iii, db, told):
    db.declare(default={"max_retries": 1})
    release = threading.Event()
    f = iii.function("f")(lambda _: release.wait() / 0)
    locked, *others = f.enqueue_many(range(4))
    iii.start()
    db.until(locked, "running")
    with holding(db, "select from iii._jobs where id = %s for update", locked) as holder:
        release.set()
        told(locked, f"to record its outcome, for a lock on iii._jobs that {holder} holds")
        assert [db.status(each) for each in others] == ["dead"] * 3
    db.until(locked, "dead")


def test_a_timeout_on_a_locked_row_keeps_no_other_transaction_open(iii, db):
    release = threading.Event()
    go = iii.function("f", timeout=1)(lambda _: current_job().connection and release.wait())
    first = go.enqueue(None)
    iii.start()
    db.until(first, "running")
    with holding(db, "select from iii._jobs where id = %s for update", first):
        second = go.enqueue(None)
        eventually(lambda: db.value("select revoked from iii._jobs where id = %s", second))
    release.set()


def test_a_dead_workers_other_queues_are_freed_while_one_is_locked(iii, db, caplog):
    db.declare(locked={})
    f = iii.function("f")(lambda _: None)
    stuck, free = f.enqueue(None, queue="locked"), f.enqueue(None, queue="default")
    connection, names = Connection(db.url), ["default", "locked"]
    run(workers.declare(connection, workers.Declaration("1", "1", "dead", names, ["f"]), True))
    wants = [loop.Queue(name).want(1, False, 0) for name in names]
    run(exchange.exchange(connection, "1", 0, exchange.Report(), wants))
    with holding(db, "select from iii._jobs where id = %s for update", stuck):
        iii.start()
        completed(db, [free])
        eventually(lambda: "dead: a job's row or its queue is locked" in caplog.text)
    completed(db, [stuck])
    eventually(lambda: not db.count("iii.workers where name = 'dead'"))


def test_an_open_cancel_and_a_migration_are_named(iii, db, told):
    f = iii.function("f")(lambda _: None)
    receipt = f.enqueue(None)
    with db.connect() as connection:
        iii.cancel(receipt, connection=connection)
        iii.start()
        told(receipt, f"held by session {connection.info.backend_pid}")
        connection.rollback()
    with holding(db, "select pg_advisory_xact_lock(iii._key('claims', ''))") as holder:
        receipt = f.enqueue(None)
        told(receipt, f"a migration holds all claims; {holder}", "warning")
    completed(db, [receipt])


@pytest.mark.parametrize("settings", [{}, {"message_group_field": "g"}])
def test_a_burst_names_the_functions_that_it_lacks(iii, db, caplog, settings):
    db.declare(default=settings)
    iii.function("known")(lambda _: None)
    for name in ("known", "missing", "also missing"):
        iii.enqueue(name, {"g": 1}, queue="default")
    iii.enqueue("later", None, queue="default", delay=3600)
    iii.run(burst=True)
    (line,) = [each for each in caplog.messages if "no worker of it has" in each]
    assert line.endswith('so they wait: "also missing", "missing"')


def test_a_full_and_a_draining_worker_say_so(iii, db, cli):
    release = threading.Event()
    _, queued = iii.function("f")(lambda _: release.wait()).enqueue_many(range(2))
    iii.start(max_running=1)
    eventually(lambda: "at its --max-running of 1" in cli("jobs", "show", queued))
    stopping = threading.Thread(target=iii.shutdown)
    stopping.start()
    eventually(lambda: "(draining)" in cli("status"))
    release.set()
    stopping.join()


def test_readyz_and_doctor_fail_when_a_supervised_workers_exchanges_do(project, iii, db, cli):
    project.write('iii.function("f")(lambda _: None)')
    refuse(db, "iii._jobs", "object_not_in_prerequisite_state", event="update of worker")
    receipt, port = iii.enqueue("f", None, queue="default"), free_port()
    worker = project.worker("--health-port", str(port), "--health-host", "127.0.0.1")
    unready = 503, "a worker process can't claim jobs; `iii-pg doctor` says why\n"
    eventually(lambda: fetch(port, "/readyz") == unready)
    assert "refused by the test" in cli("doctor", status=1)
    assert 'no job is claimed from queue "default": refused' in worker.log.read_text()
    db.rows("drop function refuse cascade")
    completed(db, [receipt])
    eventually(lambda: fetch(port, "/readyz")[0] == 200)

    db.rows("update iii._workers set protocol = 1")
    assert fetch(port, "/readyz")[1].startswith("the database was migrated for another release")
    assert "it has protocol 1, and the database was migrated" in cli("doctor", status=1)


def test_a_supervisor_reports_a_process_whose_handler_holds_the_gil(project, iii, db, cli):
    project.write("""
        import ctypes
        iii.function("f")(lambda _: time.sleep(0.2) or ctypes.PyDLL(None).sleep(600))
    """)
    soon = "import iii_pgqueue.worker.status as s; s.UNRESPONSIVE_SECONDS = 1.5"
    main = "from iii_pgqueue.cli import main; main(['worker', 'jobs'])"
    worker = project.spawn([sys.executable, "-c", f"{soon}; {main}"])
    receipt = iii.enqueue("f", None, queue="default")
    eventually(lambda: "holds the GIL" in " ".join(cli("jobs", "show", receipt).split()))
    assert "holds the GIL" in cli("doctor", status=1)
    assert "a worker claims nothing" in worker.log.read_text()
