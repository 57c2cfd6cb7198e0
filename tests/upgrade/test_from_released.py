"""A database that release 0.1 filled opens whole, beside that release's producers and workers."""

import os
import signal
import sys
import uuid
from contextlib import closing

import pytest

from iii_pgqueue import register_worker
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import check, migrate, script
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from support import Database, Project, eventually
from upgrade.releases import dump_schema, extract_released, project_on, psql, python

CONFIG = """
queue_configs:
  default: {backoff_ms: 3600000, max_backoff_ms: 3600000}
  held: {type: fifo, message_group_field: g, on_dead_letter: hold}
  limited: {rate_limit: 2/h}
  paused: {}
"""
HANDLERS = """
    @iii.function("echo")
    def echo(payload):
        iii.state.set("seen", current_job().id, payload)
        return payload

    @iii.function("picky")
    def picky(payload):
        if not Path("mended").exists():
            raise Reject("not yet")

    @iii.function("charge")
    def charge(_):
        job = current_job()
        charged = job.once("charge", os.getpid)
        job.progress("charged")
        if job.attempt == 1:
            raise ValueError("after the charge")
        return [charged, job.last_progress]

    @iii.function("slow")
    def slow(_):
        current_job().connection.execute("insert into effects values (1)")
        mark("started")
        pause_until("mended")

    iii.schedule("yearly", "0 0 1 1 *", "echo", "tick")
"""
FILL = """
from jobs import *
import json
made = {
    "completed": echo.enqueue("done", metadata={"by": "test"}, priority=3),
    "deduplicated": echo.enqueue("hook", dedupe_key="hook", dedupe_for=86400),
    "scheduled": echo.enqueue("later", delay=86400, dedupe_key="later"),
    "cancelled": echo.enqueue("never", delay=86400),
    "retrying": charge.enqueue(None),
    "dead": picky.enqueue(None),
    "holding": picky.enqueue({"g": 1}, queue="held"),
    "behind": [echo.enqueue({"g": 1, "n": n}, queue="held") for n in range(3)],
    "limited": [echo.enqueue(n, queue="limited") for n in range(2)],
    "running": slow.enqueue(None),
}
iii.cancel(made["cancelled"])
print(json.dumps(made))
"""
PRODUCER = """
import os, threading, psycopg
from jobs import *
made = []
def produce(name):
    with psycopg.connect(os.environ["III_DATABASE_URL"]) as connection:
        while not Path("enough").exists():
            key = f"{name} {len(made)}"
            # Release 0.1 can't borrow a connection of psycopg 3.2, whose cursors are no iterators.
            mine = connection if name % 2 and hasattr(psycopg.Cursor, "__next__") else None
            made.append(echo.enqueue(1, queue="paused", connection=mine))
            made.append(echo.enqueue({"g": name}, queue="held", dedupe_key=key, connection=mine))
            connection.commit()
            iii.state.set("produced", name, iii.job(made[-1]) is not None)
threading.excepthook = lambda failure: (print(repr(failure.exc_value), flush=True), os._exit(1))
threads = [threading.Thread(target=produce, args=[name]) for name in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(len(made))
"""
PUBLIC = {
    "job_status": "id",
    "attempts": "job_id, attempt",
    "dead_letters": "id",
    "state": "scope, key",
    "queues": "name",
    "audit_log": "at",
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return extract_released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def db(empty_database_url):
    return Database(empty_database_url)


@pytest.fixture
def project(db, tmp_path):
    with closing(Project(tmp_path, db.url)) as project:
        project.write(HANDLERS)
        yield project


@pytest.fixture
def old(released, project, db):
    with closing(project_on(released, project)) as old:
        (old.folder / "iii-config.yaml").write_text(CONFIG)
        old.write(HANDLERS)
        old.run("migrate", check=True)
        db.rows("create table effects (n integer)")
        assert db.value("table iii.alembic_version") == "0001"
        yield old


def public_rows(db, columns=None):
    """Every row of each public relation, and the columns that were read."""
    names = "select attname from pg_attribute where attrelid = %s::regclass and attnum > 0"
    columns = columns or {name: db.column(names, f"iii.{name}") for name in PUBLIC}
    rows = {
        name: db.rows(f"select {', '.join(columns[name])} from iii.{name} order by {order}")
        for name, order in PUBLIC.items()
    }
    return rows, columns


def test_every_row_and_every_pending_job_survives(old, project, db, cluster, database_url):
    made = eval(python(old, FILL))
    old.run("queue", "pause", "paused", check=True)
    worker = old.worker()
    old.until("started")
    for name, status in {"completed": "completed", "retrying": "retrying", "dead": "dead"}.items():
        db.until(made[name], status)
    db.until(made["holding"], "dead")
    for receipt in [made["deduplicated"], *made["limited"]]:
        db.until(receipt, "completed")
    first_pid = db.value("select pid from iii.workers")
    os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
    db.rows("update iii._heartbeats set seen_at = now() - interval '1 min'")
    db.rows("update iii._schedules set last_tick = last_tick - interval '2 years'")
    waiting = db.value("select iii.enqueue('paused', 'echo', '1')")

    before, columns = public_rows(db)
    assert len(before["job_status"]) == 14
    assert migrate(db.url).revisions[0] == "0002"
    assert public_rows(db, columns)[0] == before
    assert dump_schema(cluster, db.url) == dump_schema(cluster, database_url)
    total = Reports(Pool(db.url)).history("hour")["total"]
    assert (total["completed"], total["failed"], total["died"]) == (4, 3, 2)

    iii = register_worker(db.url)
    assert iii.enqueue("echo", 1, queue="default", dedupe_key="hook") == made["deduplicated"]
    assert iii.enqueue("echo", 1, queue="default", dedupe_key="later") == made["scheduled"]
    over_the_limit = iii.enqueue("echo", 3, queue="limited")
    db.rows("update iii._jobs set run_at = now() where id = %s", made["retrying"])
    project.mark("mended")
    project.worker(III_LIVENESS_SECONDS="1")
    assert iii.wait(made["retrying"], 30) == [first_pid, "charged"]
    db.until(made["running"], "completed")
    assert (db.count("effects"), db.outcomes(made["running"])) == (1, ["completed"])
    eventually(lambda: db.count("""iii.job_status where result = '"tick"'""") == 1)
    still = [*made["behind"], over_the_limit, waiting]
    assert [db.status(receipt) for receipt in still] == ["queued"] * 5
    assert db.status(made["scheduled"]) == "scheduled"

    project.run("dlq", "redrive", "--all", check=True)
    db.until(made["behind"][-1], "completed")
    order = db.column(
        "select id::text from iii.job_status where queue = 'held' order by started_at"
    )
    assert order == [made["holding"], *made["behind"]]
    assert iii.wait(made["dead"], 30) is None


@pytest.mark.parametrize("how", ["migrate", "psql"])
def test_a_released_producer_enqueues_throughout(old, project, db, cluster, how):
    # As a role that has only the grants that release 0.1 documents.
    role = f"app_{uuid.uuid4().hex}"
    db.rows(f"""create role {role} login;
        grant usage on schema iii to {role};
        grant select, insert, update, delete on all tables in schema iii to {role};
        grant usage, select on all sequences in schema iii to {role};
        alter default privileges in schema iii
            grant select, insert, update, delete on tables to {role};
        alter default privileges in schema iii grant usage, select on sequences to {role}""")
    url = db.url.replace("postgres@", f"{role}@")
    producer = old.spawn([sys.executable, "-c", PRODUCER], III_DATABASE_URL=url)

    def let_it_produce():
        count = db.count("iii.job_status")
        eventually(lambda: producer.poll() or db.count("iii.job_status") > count + 50)

    let_it_produce()
    if how == "migrate":
        migrate(db.url)
    else:
        done = psql(cluster, db.url, script(current="0001"))
        assert done.returncode == 0, done.stderr
    assert not check(db.url).changed
    let_it_produce()
    old.mark("enough")
    assert producer.wait(30) == 0, producer.log.read_text()
    made = int(producer.log.read_text())
    assert db.count("iii.job_status") == made
    project.burst()
    assert db.count("iii.job_status where status = 'completed'") == made


def test_a_released_worker_left_running_does_no_harm(old, project, db):
    worker = old.worker("--processes", "2")
    eventually(lambda: db.count("iii.workers") == 2)
    enqueue = "select iii.enqueue('default', 'echo', to_jsonb(n)) from generate_series(1, 3000) n"
    db.rows(enqueue)
    eventually(lambda: db.count("iii.attempts"))
    migrate(db.url)
    done = db.count("iii.attempts")
    db.rows(enqueue)
    eventually(lambda: "exchange: the iii schema" in worker.log.read_text())
    assert (db.count("iii.attempts"), db.count("iii.job_status where status = 'running'")) == (
        done,
        0,
    )

    project.worker(III_LIVENESS_SECONDS="1")
    db.until_drained()
    assert db.count("iii.attempts") == db.count("iii.state where scope = 'seen'") == 6000


def test_a_released_migrate_changes_nothing(old, db, cluster):
    migrate(db.url, load_config({"queue_configs": {"limited": {"rate_limit": "9/s"}}}))
    before = dump_schema(cluster, db.url), public_rows(db)
    assert "upgrade iii-pgqueue" in old.run("migrate").stderr
    assert (dump_schema(cluster, db.url), public_rows(db)) == before


def test_a_released_bulk_action_becomes_one_entry(old, db):
    python(old, "from jobs import *; picky.enqueue_many(range(5)); iii.run(burst=True)")
    old.run("dlq", "redrive", "--all", check=True)
    old.run("queue", "pause", "default", check=True)
    migrate(db.url)
    entries = Reports(Pool(db.url)).audit(2)["entries"]
    assert [(each["action"], each["jobs"]) for each in entries] == [("pause", 0), ("redrive", 5)]
