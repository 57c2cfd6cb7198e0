"""The queue on a Citus coordinator, with the application's tables on two nodes. Opt-in."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from chaos import run as chaos
from chaos.checker import check
from chaos.citus import BINDIR, Coordinator
from chaos.havoc import FAULTS
from iii_pgqueue import current_job, register_worker
from iii_pgqueue.db.migrate import migrate
from support import Database, Project, eventually

pytestmark = [
    pytest.mark.skipif(not BINDIR, reason="III_CITUS_BIN names no server with Citus"),
    pytest.mark.timeout(400),
]
INSERT = "insert into ledger values (%s, %s)"


def test_a_short_chaos_run_on_distributed_tables(tmp_path, monkeypatch):
    tables = {"effects": "job_id", "step_effects": "job_id", "flow_effects": "label", "plan": "id"}
    servers = []

    def make_server(settings):
        servers.append(Coordinator(settings))
        return servers[0]

    def distribute(db):
        for table, column in tables.items():
            servers[0].distribute(table, column)

    def check_on_the_coordinator(db, *arguments):
        servers[0].until_recovered()
        for table in tables:
            assert [rows > 0 for rows in servers[0].rows_by_node(table)] == [True, True], table
            db.rows("select undistribute_table(%s)", table)  # Citus lacks some of the rules' joins
        return check(db, *arguments)

    monkeypatch.setattr(chaos, "Cluster", make_server)
    monkeypatch.setattr(chaos, "check", check_on_the_coordinator)
    assert chaos.run(tmp_path, 3000, chaos.deal(len(FAULTS), seed=1), 1, distribute) == []


@pytest.fixture(scope="module")
def citus():
    with Coordinator({}) as citus:
        citus.db.declare(default={"backoff_ms": 0})
        citus.db.rows("""create table ledger (
            tenant text, entry text, unique (tenant, entry) deferrable initially deferred)""")
        citus.distribute("ledger", "tenant")
        yield citus


@pytest.fixture
def database_url(citus):
    citus.db.rows("delete from ledger")
    return citus.url


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def tenants(request, citus):
    """Each on a node of its own."""
    return citus.db.column("""
        select min(n::text) from generate_series(1, 20) n join pg_dist_placement
          on shardid = get_shard_id_for_distribution_column('ledger', n::text)
        group by groupid order by 1""")[: request.param]


def write(tenants, entry):
    for tenant in tenants:
        current_job().connection.execute(INSERT, [tenant, entry])


def assert_each_has(db, tenants, *entries):
    rows = db.rows("select tenant, entry from ledger")
    assert sorted(rows) == sorted((tenant, entry) for tenant in tenants for entry in entries)


def test_a_workflow_that_fails_at_each_turn_writes_once(iii, db, tenants):
    @iii.function("child")
    def child(entry):
        write(tenants, entry)
        assert current_job().attempt > 1

    @iii.function("parent")
    def parent(_):
        job = current_job()
        job.once("first", lambda: write(tenants, "first"))
        with suppress(ZeroDivisionError):
            job.once("undone", lambda: (write(tenants, "undone"), 1 / 0))
        job.once("second", lambda: write(tenants, "second"))
        assert job.attempt > 1
        job.gather("children", [child.bind("a"), child.bind("b")])
        write(tenants, "last")
        assert job.attempt > 2

    receipt = parent.enqueue(None)
    iii.run(burst=True)
    assert db.outcomes(receipt) == ["failed", "failed", "completed"]
    assert_each_has(db, tenants, "first", "second", "a", "b", "last")


def test_a_step_is_seen_to_write_to_a_shard_that_a_hook_wrote_to(iii, db, tenants):
    @iii.around_job
    def hook(job):
        write(tenants, f"hook {job.attempt}")
        yield

    @iii.function("hooked")
    def hooked(_):
        with suppress(ZeroDivisionError):
            current_job().once("undone", lambda: (write(tenants, "undone"), 1 / 0))
        current_job().once("step", lambda: write(tenants, "step"))
        assert current_job().attempt > 1

    hooked.enqueue(None)
    iii.run(burst=True)
    assert_each_has(db, tenants, "hook 1", "step", "hook 2")


def test_a_handler_can_not_commit(iii, db, tenants):
    @iii.function("commits")
    def commits(_):
        write(tenants, "early")
        current_job().connection.execute("commit")

    receipt = commits.enqueue(None)
    iii.run(burst=True)
    assert "commit" in iii.job(receipt).last_error
    assert_each_has(db, tenants)


def crash_in_a_commit(citus, tenant, start):
    """Crash the coordinator while a node checks the entry 'first', as the last thing it does."""
    waiting = "pg_stat_activity where wait_event = 'transactionid'"
    nodes = [node.db for node in citus.nodes]
    with nodes[0].connect() as rival:
        rival.execute(INSERT, [tenant, "first"])
        started = start()
        eventually(lambda: any(node.count(waiting) for node in nodes), 15)
        citus.stop("immediate")
        rival.rollback()
    eventually(lambda: not any(node.count(waiting) for node in nodes))
    citus.start()
    return started


@pytest.mark.parametrize("in_a_step", [False, True], ids=["job", "step"])
def test_a_crash_in_the_commit_doubles_nothing(citus, iii, db, tmp_path, tenants, in_a_step):
    with closing(Project(tmp_path, citus.url)) as project:
        project.env["III_LIVENESS_SECONDS"] = "2"
        project.write(f"""
            def write():
                entry = "again" if Path("ran").exists() else "first"
                mark("ran")
                for tenant in {tenants}:
                    current_job().connection.execute({INSERT!r}, [tenant, entry])

            @iii.function("crashes")
            def crashes(in_a_step):
                current_job().once("step", write) if in_a_step else write()""")
        receipt = iii.enqueue("crashes", in_a_step, queue="default")
        worker = crash_in_a_commit(citus, tenants[0], project.worker)
        db.until(receipt, "completed", 90)
        worker.terminate()
        worker.wait()
    citus.until_recovered()
    assert_each_has(db, tenants, "again")


def test_a_crash_in_a_producers_commit_leaves_no_row_without_its_job(citus, db, tenants):
    def produce():
        with db.connect() as connection:
            register_worker(db.url).enqueue("lost", None, queue="default", connection=connection)
            for tenant in tenants:
                connection.execute(INSERT, [tenant, "first"])

    with ThreadPoolExecutor() as threads, pytest.raises(psycopg.OperationalError):
        crash_in_a_commit(citus, tenants[0], lambda: threads.submit(produce)).result()
    citus.until_recovered()
    assert db.count("iii.job_status where function_id = 'lost'") == 0
    assert_each_has(db, tenants)


def test_set_local_holds_on_the_nodes_across_steps_and_ends_with_the_job(iii, db, tenants):
    for tenant in tenants:
        db.rows(INSERT, tenant, "seed")

    def on_the_nodes():
        # With a column in its argument, the function is run where the row is.
        query = """select coalesce(current_setting('app.tenant' || left(entry, 0), true), '')
                   from ledger where tenant = %s and entry = 'seed'"""
        return [current_job().connection.execute(query, [t]).fetchone()[0] for t in tenants]

    @iii.function("sets")
    def sets(_):
        job = current_job()
        job.connection.execute("set local app.tenant = 'o''hara 100%'")
        seen = on_the_nodes()
        job.once("write", lambda: write(tenants, "step"))
        seen += on_the_nodes()
        with suppress(ZeroDivisionError):
            job.once("undone", lambda: (write(tenants, "undone"), 1 / 0))
        iii.enqueue("follows", None)
        return seen + on_the_nodes()

    iii.function("follows")(lambda _: iii.state.set("seen", "next", on_the_nodes()))
    receipt = sets.enqueue(None)
    iii.run(burst=True)
    assert iii.wait(receipt, 0) == ["o'hara 100%"] * 3 * len(tenants)
    assert iii.state.get("seen", "next") == [""] * len(tenants)


def test_a_later_release_migrates_and_the_queue_stays_on_the_coordinator(citus, db):
    db.rows("comment on table iii.alembic_version is 'routines 2 of another release'")
    assert migrate(db.url).definitions
    distributed = "select table_name::text from citus_tables where citus_table_type <> 'local'"
    assert db.column(distributed) == ["ledger"]
    for node in citus.nodes:
        assert node.db.value("select to_regclass('iii._jobs')") is None


def test_citus_that_is_added_later_is_set_up_by_one_call(citus):
    db = Database(citus.create_database())
    db.declare()
    db.rows("create extension citus")
    db.rows("select citus_set_coordinator_host(%s, 5432)", citus.host)
    for _ in range(2):
        db.rows("select iii.set_up_citus()")
    with db.connect() as connection:
        register_worker(db.url).enqueue("f", None, queue="default", connection=connection)
        assert connection.execute("show iii.two_phases").fetchone() == ("on",)
