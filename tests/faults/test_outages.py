"""A server that restarts, turns read-only, fails over, or sits behind PgBouncer."""

import os
import shutil
import signal
import time
from contextlib import closing, contextmanager

import psycopg
import pytest

from faults.rig import KINDS, NEVER, Rig, until_logged
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster
from pooler import NEEDS_PGBOUNCER, start_pgbouncer
from support import Database, Project, eventually, free_port


@contextmanager
def own_rig(server, folder):
    migrate(server.url)
    with closing(Project(folder, server.url)) as project:
        rig = Rig(project, Database(server.url))
        rig.db.declare(default={"max_retries": 1})
        yield rig


def start_both_kinds(rig, **env):
    receipts = [rig.enqueue(kind, kind) for kind in KINDS]
    worker = rig.worker(**env)
    for kind in KINDS:
        rig.project.until(f"{kind}-1")
    return worker, receipts


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_worker_rides_out_a_restart(tmp_path, mode):
    with Cluster() as server, own_rig(server, tmp_path) as rig:
        url = f"{server.url}&password=hunter2"
        worker, receipts = start_both_kinds(rig, III_DATABASE_URL=url)
        server.stop(mode)
        rig.project.mark("go")
        until_logged(worker, "can't reach the database")
        server.start()

        # A buffered result waits for the server. A transaction is lost with it.
        assert [rig.committed_once(receipt) for receipt in receipts] == [1, 2]
        log = worker.log.read_text()
        assert not any(text in log for text in ("hunter2", "postgresql://", "Traceback"))


def test_nobody_is_presumed_dead_for_an_outage_that_all_shared(tmp_path):
    with Cluster() as server, own_rig(server, tmp_path) as rig:
        limit = {"III_LIVENESS_SECONDS": "4"}
        receipt, slow = rig.enqueue("buffered"), rig.worker(**limit)
        rig.project.until("job-1")
        rig.worker(**limit)
        os.killpg(slow.pid, signal.SIGSTOP)  # so that the other is the first to come back
        server.stop()
        time.sleep(4.5)  # the outage, which is longer than the limit
        server.start()

        reports = set()
        since = "select seen_at from iii.workers where seen_at > pg_postmaster_start_time()"
        eventually(lambda: reports.update(rig.db.column(since)) or len(reports) >= 3)
        os.killpg(slow.pid, signal.SIGCONT)
        rig.project.mark("go")
        assert rig.committed_once(receipt) == len(rig.runs()) == 1


def test_a_child_that_dies_during_an_outage_is_replaced_after_it(tmp_path):
    with Cluster() as server, own_rig(server, tmp_path) as rig:
        receipt, worker = rig.enqueue("buffered"), rig.worker(**NEVER)
        child = rig.until_run()
        server.stop()
        os.kill(child, signal.SIGKILL)
        until_logged(worker, "did not start", times=2)
        server.start()
        rig.project.mark("go")
        assert rig.committed_once(receipt) == 2


def test_a_read_only_spell_spends_no_attempt(tmp_path):
    with Cluster() as server, own_rig(server, tmp_path) as rig:

        def set_read_only(value):
            rig.db.rows(f"alter system set default_transaction_read_only = {value}")
            rig.db.rows("select pg_reload_conf()")
            eventually(lambda: rig.db.value("show transaction_read_only") == value)

        rig.write("""
            @iii.function("writer")
            def writer(name):
                started(name)
                pause_until("go")
                mark("writing")
                current_job().connection.execute("insert into effects values ('writer')")
        """)
        writer = rig.enqueue("writer")
        worker, receipts = start_both_kinds(rig)
        rig.until_run()
        set_read_only("on")
        rig.project.mark("go")
        rig.project.until("writing")
        until_logged(worker, "read-only", times=2)
        set_read_only("off")

        assert [rig.committed_once(receipt) for receipt in receipts] == [1, 1]
        rig.db.until(writer, "completed")
        assert rig.db.outcomes(writer) == ["completed"]
        assert rig.db.count("effects where name = 'writer'") == 1


def test_workers_follow_a_failover_to_a_promoted_replica(tmp_path):
    with (
        Cluster(port=free_port()) as primary,
        Cluster(port=free_port()) as replica,
        own_rig(primary, tmp_path) as rig,
    ):
        replica.stop()
        shutil.rmtree(replica.data_dir)
        copy = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        replica.run("pg_basebackup", *copy, "-d", primary.url, "-D", replica.data_dir)
        replica.start()
        # The replica comes first, and must be passed over for as long as it is one.
        url = f"postgresql://postgres@127.0.0.1:{replica.port},127.0.0.1:{primary.port}/postgres"
        _, receipts = start_both_kinds(rig, III_DATABASE_URL=url)
        rig.db.url = replica.url
        eventually(lambda: rig.db.count("iii.job_status where status = 'running'") == 2)

        primary.stop("immediate")
        rig.project.mark("go")
        assert rig.db.value("select pg_promote()")
        assert [rig.committed_once(receipt) for receipt in receipts] == [1, 2]
        rig.until_working()


@NEEDS_PGBOUNCER
def test_everything_works_through_pgbouncer_in_transaction_mode(rig, project, db):
    project.env["III_DATABASE_URL"] = pooled_url = start_pgbouncer(project, db.url)
    Database(pooled_url).declare(default={"max_retries": 1, "concurrency": 4})
    rig.write("""
        @iii.function("echo")
        async def echo(n):
            connection = await current_job().connection_async()
            for _ in range(7):  # more than it takes psycopg to prepare a statement
                cursor = await connection.execute(f"select %s::text || '{n[-1]}'", [n])
                assert await cursor.fetchone() == (n + n[-1],)
            increment = {"type": "increment", "path": "n", "by": 1}
            await iii.state.update_async("count", "all", [increment])
            await current_job().progress_async(n)
    """)
    receipt = rig.enqueue("transactional")
    worker = rig.worker("--processes", "2")
    project.until("job-1")
    os.kill(rig.until_run(), signal.SIGKILL)
    project.until("job-2")
    project.mark("go")
    assert rig.committed_once(receipt) == 2

    with psycopg.connect(pooled_url) as connection:
        connection.execute(
            "select iii.enqueue('default', 'echo', to_jsonb(n::text))"
            " from generate_series(1, 200) n"
        )
    eventually(lambda: db.count("iii.attempts") >= 201)
    assert db.column("select distinct outcome from iii.attempts") == ["completed"]
    assert db.value("select value from iii.state where scope = 'count'") == {"n": 200}
    worker.terminate()
    assert worker.wait(30) == 0
    # Nothing is left behind on the connections that other clients will get.
    here = "database = (select oid from pg_database where datname = current_database())"
    assert db.count(f"pg_locks where locktype = 'advisory' and {here}") == 0


@NEEDS_PGBOUNCER
@pytest.mark.parametrize("ending", ["completes", "fails after a step"])
def test_through_pgbouncer_only_what_a_job_changed_is_undone(project, db, ending):
    db.declare(default={"max_retries": 1})
    db.rows("""create function set_region() returns text
               language sql as $$ select set_config('app.region', 'eu', false) $$""")
    for_all = "set search_path = shared; set statement_timeout = 9000; set app.env = live"
    pooled = start_pgbouncer(project, db.url, f"pool_size=1 connect_query='{for_all}'")
    project.write("""
        @iii.function("f")
        def handler(ending):
            job = current_job()
            job.connection.execute("set search_path = mine; set work_mem = '9MB'")
            job.connection.execute("select set_config(%s, 'acme', false)", ["app.tenant"])
            job.connection.execute("select public.set_region()")
            job.once("write", lambda: iii.state.set("s", "k", 1))
            job.connection.execute("set role pg_monitor")
            assert ending == "completes"
    """)
    receipt = db.value("select iii.enqueue('default', 'f', to_jsonb(%s::text))", ending)
    project.burst("--database-url", pooled)
    assert db.status(receipt) == ("completed" if ending == "completes" else "dead")
    names = ["search_path", "statement_timeout", "app.env", "work_mem", "role"]
    query = "select coalesce(current_setting(name, true), '') from unnest(%s::text[]) name"
    left = Database(pooled).column(query, [*names, "app.tenant", "app.region"])
    assert left == ["shared", "9s", "live", "4MB", "none", "", ""]


@NEEDS_PGBOUNCER
def test_a_failover_that_pgbouncer_hides_strands_no_job(tmp_path):
    with Cluster() as server, own_rig(server, tmp_path) as rig:
        rig.project.env["III_DATABASE_URL"] = pooled = start_pgbouncer(rig.project, server.url)
        receipt, worker = rig.enqueue("buffered"), rig.worker(**NEVER)
        rig.project.until("job-1")
        # A replica that has seen the claim, and will never hear of the completion.
        behind = server.data_dir.with_name("behind")
        server.run("pg_basebackup", "-c", "fast", "--no-sync", "-d", server.url, "-D", behind)
        rig.project.mark("go")
        rig.until_working()
        assert rig.committed_once(receipt) == 1

        os.killpg(worker.pid, signal.SIGSTOP)  # so that it sees no error
        server.stop()
        shutil.rmtree(server.data_dir)
        behind.rename(server.data_dir)
        server.start()
        assert Database(pooled).status(receipt) == "running"
        os.killpg(worker.pid, signal.SIGCONT)
        assert rig.committed_once(receipt) == 2
