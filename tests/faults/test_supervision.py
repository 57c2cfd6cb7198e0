"""Starting, restarting, rolling out and forking."""

import os
import signal
import socket
from collections import Counter

import pytest

from faults.rig import is_alive, until_logged
from iii_pgqueue.db.migrate import migrate
from support import eventually


def test_each_process_runs_at_most_max_running_jobs(rig, project, db):
    receipts = [rig.enqueue("buffered", f"job{n}") for n in range(6)]
    rig.worker("--processes", "2", "--max-running", "2")
    eventually(lambda: len(list(project.folder.glob("job?-1"))) == 4)
    assert list(Counter(pid for n in range(6) for pid in rig.runs(f"job{n}")).values()) == [2, 2]
    assert db.count("iii.job_status where status = 'running'") == 4
    project.mark("go")
    assert [rig.committed_once(receipt) for receipt in receipts] == [1] * 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("drop schema iii cascade", "schema is missing"),
        ("update iii.alembic_version set version_num = '0000'", "schema is too old"),
    ],
)
def test_a_first_start_without_the_schema_fails_with_one_message(rig, project, db, damage, message):
    db.rows(damage)
    done = project.run("worker", "jobs", "--processes", "3")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert message in line
    assert "iii-pg migrate" in line


def test_a_first_start_without_a_server_fails_and_shows_no_password(rig, project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"postgresql://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/app"
        done = project.run("worker", "jobs", "--database-url", url)
    assert done.returncode == 1
    assert done.stderr.count("can't reach the database") == 1
    assert "hunter2" not in done.stderr
    assert "Traceback" not in done.stderr


def test_a_first_start_fails_if_the_import_does(rig, project):
    rig.write("raise RuntimeError('bad deploy')")
    done = project.run("worker", "jobs")
    assert done.returncode == 1
    assert "RuntimeError: bad deploy" in done.stderr


def test_later_starts_are_retried_with_backoff(rig, project, db):
    rig.write("""
        if Path("broken").exists():
            raise IIIError("not today")
    """)
    worker = rig.worker()
    rig.until_working()
    project.mark("broken")
    os.kill(db.value("select pid from iii.workers"), signal.SIGKILL)
    until_logged(worker, "did not start: not today", times=4)
    (project.folder / "broken").unlink()
    rig.until_working()


def test_a_sidecar_learns_the_database_and_its_deaths_stop_no_work(rig, project):
    rig.write("""
        from iii_pgqueue.worker.process import WorkerProcess
        from iii_pgqueue.worker.supervisor import Supervisor

        def sidecar(_):
            if supervisor.url is None:
                mark("early")
                os._exit(1)
            started("sidecar")
            time.sleep(600)

        def load():
            pause_until("early")
            return iii.internals.worker_settings(None, False, 10, 4), iii.internals.registry

        supervisor = Supervisor(WorkerProcess(load, contextlib.nullcontext), health=sidecar)
    """)
    worker = rig.embedded("supervisor.run()")
    os.kill(rig.until_run(1, "sidecar"), signal.SIGKILL)
    second = rig.until_run(2, "sidecar")
    rig.until_working()
    worker.terminate()
    assert worker.wait(30) == 0
    assert not is_alive(second)


def test_a_new_function_waits_for_a_new_worker_and_holds_only_its_group(rig, project, db, iii):
    db.declare(lane={"type": "fifo", "message_group_field": "g", "concurrency": 1})
    rig.worker()
    new = [rig.enqueue("new"), iii.enqueue("new", {"g": 1}, queue="lane")]
    behind = iii.enqueue("quick", {"g": 1}, queue="lane")
    db.until(iii.enqueue("quick", {"g": 2}, queue="lane"), "completed")
    rig.until_working()
    assert [(iii.job(r).status, iii.job(r).attempt) for r in [*new, behind]] == [("queued", 0)] * 3

    rig.write("iii.register_function('new', lambda _: None)", module="release2")
    project.worker(module="release2")
    db.until_drained()
    assert [db.outcomes(receipt) for receipt in [*new, behind]] == [["completed"]] * 3


def test_migrate_runs_beside_busy_workers(rig, project, db, database_url):
    db.declare(default={"max_retries": 1}, lane={"type": "fifo", "max_retries": 1})
    rig.write("""
        @iii.function("relay")
        def relay(n):
            job = current_job()
            iii.state.update("count", n, [{"type": "increment", "path": "n", "by": 1}])
            job.connection.execute("select count(*) from iii.job_status where id = %s", [job.id])
            iii.enqueue("doomed", None, queue="default")
            if not Path("enough").exists():
                relay.enqueue(n, queue=job.queue)

        @iii.function("doomed")
        def doomed(_):
            raise Reject()
    """)
    for n, queue in enumerate(["default", "default", "lane"]):
        rig.enqueue("relay", str(n), queue)
    rig.worker("--processes", "2")
    for round in range(5):
        done = db.count("iii.attempts")
        eventually(lambda done=done: db.count("iii.attempts") > done + 20)
        db.rows("comment on table iii.alembic_version is 'an older release'")
        assert migrate(database_url).definitions
        db.declare(default={"max_retries": 1, "concurrency": 5 + round})
    project.mark("enough")
    db.until_drained()

    relayed = db.count("iii.job_status where function_id = 'relay' and status = 'completed'")
    assert db.count("iii.attempts") == 2 * relayed == 2 * db.count("iii.dead_letters")
    assert db.value("select sum((value -> 'n')::int) from iii.state") == relayed


def test_a_client_and_its_worker_survive_a_fork(rig, db):
    rig.write("""
        def use(name):
            for n in range(50):
                iii.state.set(name, n, n)
                assert iii.state.get(name, n) == n
            assert iii.wait(quick.enqueue(None), 30)

        def main():
            iii.start()
            use("before")
            children = []
            for n in range(3):
                if (pid := os.fork()) == 0:
                    if n == 0:
                        iii.start()
                    use(f"child{n}")
                    sys.exit()  # its clean-up must not touch the parent's worker or connections
                children.append(pid)
            use("during")
            assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
            use("after")
    """)
    program = rig.embedded("main()")
    assert program.wait(90) == 0
    assert "lost the database" not in program.log.read_text()
    assert (db.count("iii.state"), db.count("iii.workers")) == (300, 0)


@pytest.mark.parametrize("how", ["supervised", "embedded"])
def test_a_process_that_a_handler_forks_is_outside_the_job_and_can_be_ended(rig, project, db, how):
    rig.write("""
        import multiprocessing

        def helper():
            iii.state.set("helper", "wrote", True)
            mark("forked")
            while True:
                time.sleep(0.05)

        @iii.function("forks")
        def forks(_):
            process = multiprocessing.get_context("fork").Process(target=helper)
            process.start()
            pause_until("forked")
            process.terminate()
            process.join()
            return process.exitcode
    """)
    receipt = rig.enqueue("forks")
    rig.worker() if how == "supervised" else rig.embedded()
    db.until(receipt, "completed")
    assert db.value("select result from iii.job_status") == -signal.SIGTERM
    assert db.rows("select key, job_id from iii.state") == [("wrote", None)]
