"""Servers as operators set them up: publications, cutovers, two-phase commit and strict grants."""

import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from iii_pgqueue import register_worker
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster
from iii_pgqueue.testing import drain
from support import Database, doc_blocks, eventually
from upgrade.releases import extract_released, project_on, python

FIFO = {"type": "fifo", "message_group_field": "g"}
OURS = "pg_class where relnamespace = 'iii'::regnamespace and relkind"


@pytest.fixture(scope="module")
def server():
    settings = {"fsync": "off", "wal_level": "logical", "max_prepared_transactions": 2}
    with Cluster(settings) as cluster:
        yield cluster


@pytest.fixture
def clients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []
    yield lambda url: made.append(register_worker(url)) or made[-1]
    for client in made:
        client.shutdown(grace=0)


def test_every_table_works_under_a_publication(iii, db, kind):
    db.rows("create publication everything for all tables")
    tables = db.column(f"select oid::regclass::text from {OURS} = 'r'")
    assert "iii._group_checks" in tables
    for table in tables:
        # This is refused, even for no rows, if the table has no replica identity.
        db.rows(f"delete from {table} where false")
    db.declare(q=kind)
    f = iii.function("f", queue="q")(lambda payload: payload["n"])
    made = f.enqueue_many({"g": 1, "n": n} for n in range(3))
    iii.start()
    assert [iii.wait(receipt, 30) for receipt in made] == [0, 1, 2]


def test_a_cutover_by_logical_replication_keeps_order(server, clients):
    old, new = Database(server.create_database()), Database(server.create_database())
    old.declare(q=FIFO)
    ran = []

    def client_of(database):
        client = clients(database.url)
        client.function("f", queue="q")(lambda payload: ran.append(payload["n"]))
        return client

    before = client_of(old)
    before.enqueue_many("f", ({"g": 1, "n": n} for n in range(5)))
    before.enqueue("f", {"g": 1, "n": 5}, delay=3600)
    before.enqueue_many("f", ({"g": 1, "n": n} for n in range(6, 9)))
    drain(before)
    assert ran == list(range(5))

    dump = subprocess.check_output([server.bindir / "pg_dump", "--schema-only", old.url])
    subprocess.run([server.bindir / "psql", "-Xq", new.url], input=dump, capture_output=True)
    old.rows("create publication everything for all tables")
    old.rows("select pg_create_logical_replication_slot('move', 'pgoutput')")
    new.rows(
        f"create subscription move connection '{old.url}' publication everything"
        " with (create_slot = false)"
    )
    eventually(
        lambda: new.value("select bool_and(srsubstate in ('s', 'r')) from pg_subscription_rel"), 90
    )
    new.rows("drop subscription move")

    after = client_of(new)
    after.enqueue_many("f", ({"g": 1, "n": n} for n in range(9, 12)))
    assert new.value("select iii._set_paused('default', true, 'me')") == "true"
    drain(after, scheduled=True)
    assert ran == list(range(12))


def test_every_sequence_catches_up_with_the_clock(db):
    sequences = db.column(f"select oid::regclass::text from {OURS} = 'S'")
    assert sequences
    for sequence in sequences:
        db.rows("select iii._keep_up_with_clock(%s)", sequence)
        assert db.value("select nextval(%s) > iii._micros(now() - '1 min'::interval)", sequence)


def test_catching_up_keeps_no_lock_and_never_goes_back(db):
    def take(_):
        with db.connect() as connection:
            connection.execute("select iii._keep_up_with_clock('iii._job_seq')")
            locks = "select from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
            assert connection.execute(locks).rowcount == 0
            query = "select nextval('iii._job_seq') from generate_series(1, 200)"
            return [number for (number,) in connection.execute(query)]

    with ThreadPoolExecutor(4) as threads:
        taken = list(threads.map(take, range(8)))
    assert all(numbers == sorted(numbers) for numbers in taken)
    assert len({number for numbers in taken for number in numbers}) == 1600


def test_two_phase_commit_does_not_depend_on_an_idle_worker(server, clients):
    db = Database(server.create_database())
    db.declare(default={"poll_interval_ms": 50})
    iii = clients(db.url)
    f = iii.register_function("f", str)

    def prepare(*settings):
        with closing(db.connect()) as connection:
            connection.tpc_begin(uuid.uuid4().hex)
            for setting in settings:
                connection.execute(setting)
            receipt = f.enqueue(1, connection=connection)
            connection.tpc_prepare()
            connection.tpc_commit()
        return receipt

    made = []
    for idle_worker in (False, True):
        if idle_worker:
            iii.start()
            db.until_drained()
            eventually(
                lambda: db.count("pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock'")
            )
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="NOTIFY"):
            prepare()
        made.append(prepare("set local iii.notify = off"))
    assert [iii.wait(receipt, 30) for receipt in made] == ["1", "1"]
    assert db.count("iii.job_status") == 2


@pytest.mark.parametrize("release", ["this", "upgraded"])
def test_the_documented_grants_suffice_without_public_execute(
    empty_database_url, project, clients, tmp_path, release
):
    db = Database(empty_database_url)
    db.rows("alter default privileges revoke execute on functions from public")
    if release == "this":
        migrate(db.url)
    else:
        project.env["III_DATABASE_URL"] = db.url
        old = project_on(extract_released(tmp_path / "released"), project)
        python(old, "from iii_pgqueue.cli import main; main(['migrate'])")
        db.rows("create publication everything for all tables")
    suffix = uuid.uuid4().hex
    db.rows(f"create role app_{suffix} login")
    for page, role in ("deployment.md", "app"), ("audit.md", "auditor"):
        grants = next(block for block in doc_blocks(page, "sql") if "grant usage" in block)
        if release == "upgraded" and role == "auditor":
            migrate(db.url)
        db.rows(re.sub(rf"\b{role}\b", f"{role}_{suffix}", grants))
    db.declare(q=FIFO)

    iii = clients(db.url.replace("postgres@", f"app_{suffix}@"))
    f = iii.function("f", queue="q")(lambda _: iii.state.set("s", "k", 1) or 2)
    assert iii.cancel(f.enqueue({"g": 1}, dedupe_key="k", expires_in=60))
    receipt = f.enqueue({"g": 1})
    iii.start()
    assert iii.wait(receipt, 30) == 2
    auditor = Database(db.url.replace("postgres@", f"auditor_{suffix}@"))
    assert len(auditor.rows("select * from iii.job_status, iii.queue_stats")) == 4
