"""Processes that die or freeze."""

import os
import signal

import pytest

from faults.rig import KINDS, NEVER, QUICK, is_alive, until_logged
from support import eventually


def test_a_killed_workers_job_is_rerun_by_its_successor_with_default_settings(rig, project, db):
    db.declare(default={"concurrency": 1, "max_retries": 1})
    receipt, worker = rig.enqueue("transactional"), rig.worker()
    project.until("job-1")
    os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
    project.mark("go")

    rig.worker()
    assert rig.committed_once(receipt) == 2
    assert db.count("iii.workers") == 1


def test_a_dead_childs_job_is_freed_without_waiting_for_its_silence(rig, project, db):
    db.declare(default={"type": "fifo", "concurrency": 1, "max_retries": 1})
    first, second = rig.enqueue("transactional"), rig.enqueue("buffered", "next")
    worker = rig.worker(**NEVER)
    os.kill(rig.until_run(), signal.SIGKILL)

    rig.until_run(2)
    assert rig.runs("next") == []
    project.mark("go")
    assert (rig.committed_once(first), rig.committed_once(second)) == (2, 1)
    assert "died: signal 9" in worker.log.read_text()


def test_an_embedded_worker_recovers_the_jobs_of_others(rig, project):
    receipt, worker = rig.enqueue("buffered"), rig.embedded(**QUICK)
    project.until("job-1")
    worker.kill()
    worker.wait()
    project.mark("go")
    assert rig.embedded("iii.run(burst=True)", **QUICK).wait(60) == 0
    assert rig.committed_once(receipt) == 2


def test_a_handler_that_holds_the_gil_is_not_taken_for_dead(rig, project, db):
    rig.write("""
        @iii.function("hog")
        def hog(name):
            started(name)
            hold_the_gil()
    """)
    receipt, limit = rig.enqueue("hog"), {"III_LIVENESS_SECONDS": "3"}
    rig.worker(**limit)
    project.until("holding")
    rig.worker(**limit)

    outlasted = "iii.workers where seen_at > (select max(started_at) + '4.5 s' from iii.workers)"
    eventually(lambda: db.count(outlasted) == 2)
    (project.folder / "gil").write_text(".")
    db.until(receipt, "completed")
    assert len(rig.runs()) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_workers_late_commit_is_refused_whole(rig, project, db, kind):
    receipt, frozen = rig.enqueue(kind), rig.worker(**QUICK)
    project.until("job-1")
    os.killpg(frozen.pid, signal.SIGSTOP)
    other = rig.worker(**QUICK)
    # The rerun needs the key that the frozen transaction had locked.
    project.until("job-2")
    rerun = rig.runs()[1]
    os.kill(rerun, signal.SIGSTOP)
    # Its keeper no longer vouches for it, so nobody else may judge while the first one commits.
    os.kill(other.pid, signal.SIGSTOP)

    project.mark("go")
    os.kill(rig.runs()[0], signal.SIGCONT)
    until_logged(frozen, "presumed dead")
    rig.until_working()
    assert db.status(receipt) == "running"
    assert db.count("iii.state") == db.count("effects") == 0

    os.killpg(other.pid, signal.SIGCONT)
    os.killpg(frozen.pid, signal.SIGCONT)
    assert rig.committed_once(receipt) >= 2


def test_a_worker_that_is_shut_out_leaves_no_claim_under_its_old_name(rig, project, db):
    receipt = rig.enqueue("buffered")
    rig.worker(**NEVER)
    project.until("job-1")
    db.rows("update iii._workers set epoch = 1000")

    project.until("job-2")
    project.mark("go")
    assert rig.committed_once(receipt) == 2
    assert db.count("iii.workers") == 1


@pytest.mark.parametrize(
    ("how", "cause"),
    [("exit", "exit status 0"), ("segfault", "signal 11"), ("out of memory", "signal 9")],
)
def test_a_job_that_kills_its_process_alone_ends_dead(rig, project, db, how, cause):
    db.declare(default={"max_retries": 2, "backoff_ms": 0}, others={"max_retries": 1})
    rig.write("""
        @iii.function("poison")
        def poison(how):
            run = started("poison")
            for n in range(3):
                pause_until(f"n{n}-{min(run, 2)}")
            if how == "segfault":
                import resource
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            if how == "out of memory":
                os.kill(os.getpid(), signal.SIGKILL)  # as the kernel would
            os._exit(0)

        @iii.function("neighbour")
        def neighbour(name):
            if (run := started(name)) <= 2:
                mark(f"{name}-{run}")
                time.sleep(600)
    """)
    poison = rig.enqueue("poison", how)
    neighbours = [rig.enqueue("neighbour", f"n{n}", "others") for n in range(3)]
    project.burst()

    assert (db.status(poison), db.outcomes(poison)) == ("dead", ["crashed"] * 2)
    assert cause in db.value("select last_error from iii.dead_letters")
    assert [db.outcomes(receipt) for receipt in neighbours] == [["completed"]] * 3


def test_a_job_that_kills_an_embedded_worker_ends_dead_over_its_restarts(rig, db):
    db.declare(default={"max_retries": 1})
    rig.write("""
        @iii.function("poison")
        def poison(_):
            os._exit(7)
    """)
    receipt = rig.enqueue("poison")
    exits = [rig.embedded("iii.run(burst=True)", **QUICK).wait(60) for _ in range(4)]
    assert exits == [7, 7, 7, 0]
    assert (db.status(receipt), db.outcomes(receipt)) == ("dead", ["crashed"])


def test_sys_exit_is_an_ordinary_failure(rig, project, db):
    db.declare(default={"max_retries": 2, "backoff_ms": 0})
    rig.write("""
        @iii.function("plain")
        def plain(name):
            started(name)
            sys.exit(3)

        @iii.function("awaited")
        async def awaited(name):
            plain(name)
    """)
    receipts = [rig.enqueue("plain"), rig.enqueue("awaited")]
    project.burst()
    assert [db.outcomes(receipt) for receipt in receipts] == [["failed"] * 2] * 2
    assert len(set(rig.runs())) == 1


def test_a_killed_supervisor_leaves_no_orphan(rig, project, db):
    rig.write("""
        @iii.function("hog")
        def hog(_):
            hold_the_gil() if sys.platform == "linux" else mark("holding")
    """)
    worker = rig.worker("--processes", "2")
    eventually(lambda: db.count("iii.workers") == 2)
    children = db.column("select pid from iii.workers")
    rig.enqueue("hog")
    project.until("holding")
    worker.kill()
    eventually(lambda: not any(map(is_alive, children)))
