"""Upgrades from this release to a made-up next one, beside this release's workers and producers."""

from contextlib import closing

import pytest

from iii_pgqueue.db.migrate import migrate, script
from iii_pgqueue.db.schema import REVISION
from iii_pgqueue.errors import DatabaseError, NewerSchema
from support import III_PG, eventually
from upgrade.releases import NextRelease, dump_schema, project_on, psql

HANDLERS = """
    @iii.function("relay")
    def relay(n):
        current_job().connection.execute("select count(*) from iii.job_status, pg_sleep(0.05)")
        if not Path("enough").exists():
            relay.enqueue(n)

    @iii.function("slow")
    def slow(_):
        mark("started")
        pause_until("go")

    iii.register_function("echo", lambda payload: payload)
"""


@pytest.fixture
def release(tmp_path_factory):
    return NextRelease(tmp_path_factory.mktemp("next"))


@pytest.fixture
def new(release, project):
    project.write(HANDLERS)
    with closing(project_on(release.folder, project)) as new:
        new.write(HANDLERS)
        yield new


def routines(db, name):
    where = "pronamespace = 'iii'::regnamespace and proname like %s"
    return db.column(f"select oid::regprocedure::text from pg_proc where {where}", name)


def test_a_routine_gains_an_argument_and_keeps_its_grants(release, new, db, iii):
    db.rows("revoke execute on function iii._insert from public")
    db.rows("grant execute on function iii._insert to pg_monitor")
    release.edit("db/sql/enqueue.sql", "settings text default null", r"\g<0>, more text default ''")
    new.run("migrate", check=True)
    (routine,) = routines(db, r"\_insert")
    assert routine.count("text") == 8
    may = "select has_function_privilege(%s, %s, 'execute')"
    assert [db.value(may, role, routine) for role in ("pg_monitor", "public")] == [True, False]
    assert db.status(iii.enqueue("echo", 1, queue="default")) == "queued"


def test_a_return_type_changes_and_routines_that_are_gone_are_dropped(release, new, db):
    db.rows("""
        create function iii._answer() returns text language sql as 'select 1';
        create function iii._gone() returns text language sql as 'select 1';
        create view iii._gone_too as select iii._gone();
        create view iii._uses as select iii._answer()::text""")
    release.add_routines(
        "create or replace function iii._answer() returns integer language sql as 'select 2';\n"
        "create or replace view iii._uses as select iii._answer()::text;\n"
    )
    new.run("migrate", check=True)
    assert (db.value("select iii._answer()"), db.value("table iii._uses")) == (2, "2")
    assert routines(db, r"\_gone") == routines(db, r"\_replaced%") == []
    assert db.value("select to_regclass('iii._gone_too')") is None


def test_a_claim_gains_fields_beside_an_old_worker(release, new, project, db, iii):
    release.edit("db/sql/claim.sql", "'got', due.got,", "'more', 1, 'got', due.got,")
    release.edit("db/sql/claim.sql", " as line,", r" || e'\\tmore' as line,")
    project.worker()
    assert iii.wait(iii.enqueue("echo", 1, queue="default"), 30) == 1
    new.run("migrate", check=True)
    assert iii.wait(iii.enqueue("echo", 2, queue="default"), 30) == 2
    project.burst()  # and an old worker can still start


def test_an_older_release_never_goes_backwards(release, new, db, cluster):
    release.add_routines("create or replace function iii._new() returns int return 1;\n")
    new.run("migrate", check=True)
    before = dump_schema(cluster, db.url)
    with pytest.raises(NewerSchema, match="upgrade iii-pgqueue"):
        migrate(db.url)
    assert "newer release" in psql(cluster, db.url, script(current=REVISION)).stderr
    assert dump_schema(cluster, db.url) == before


@pytest.mark.parametrize("how", ["migrate", "psql"])
def test_a_table_changes_beside_busy_workers(release, new, project, db, iii, cluster, how):
    release.add_revision("alter table iii._jobs add colour text")
    iii.enqueue_many("relay", range(8), queue="default")
    project.worker()
    eventually(lambda: db.count("iii.attempts") > 8)
    if how == "migrate":
        new.run("migrate", "--wait", "30", check=True)
    else:
        assert "--from" in psql(cluster, db.url, new.run("migrate", "--sql").stdout).stderr
        done = psql(cluster, db.url, new.run("migrate", "--sql", "--from", REVISION).stdout)
        assert done.returncode == 0, done.stderr
    new.run("migrate", "--check", check=True)
    done = db.count("iii.attempts")
    eventually(lambda: db.count("iii.attempts") > done + 8)
    project.mark("enough")
    db.until_drained()
    assert db.column("select distinct outcome from iii.attempts") == ["completed"]


def test_a_new_protocol_lets_jobs_end_and_stops_old_workers(release, new, project, db, iii):
    release.change_protocol()
    worker = project.worker()
    running = iii.enqueue("slow", None, queue="default")
    project.until("started")
    refused = new.run("migrate", "--wait", "0.2")
    assert f"job {running} was still running" in refused.stderr

    migration = new.spawn([*III_PG, "migrate"])
    eventually(lambda: db.count("pg_stat_activity where wait_event = 'PgSleep'"))
    held = iii.enqueue("echo", 1, queue="default")
    project.mark("go")
    assert migration.wait(30) == 0
    assert (db.outcomes(running), db.status(held)) == (["completed"], "queued")
    eventually(lambda: "migrated for worker protocol 1000" in worker.log.read_text())
    assert "migrated for worker protocol 1000" in project.run("worker", "jobs").stderr
    new.burst()
    assert db.outcomes(held) == ["completed"]


def test_a_transaction_that_stays_open_is_named(db, iii):
    db.rows("comment on table iii.alembic_version is 'an older release'")
    with db.connect(application_name="report") as connection:
        iii.enqueue("echo", 1, queue="default", connection=connection)
        with pytest.raises(DatabaseError, match=rf"session {connection.info.backend_pid} .*report"):
            migrate(db.url, wait=0.2)
