"""Deploys: SIGTERM strands nothing and spends no attempt."""

import os
import signal

import pytest

from faults.rig import NEVER, until_logged

BOTH = pytest.mark.parametrize("how", ["supervised", "embedded"])
WATCHER = """
    @iii.function("watcher")
    def watcher(name):
        started(name)
        iii.state.set("watcher", "wrote", True)
        while not current_job().stopping:
            time.sleep(0.01)
        mark("stopping")
        raise Snooze(0)
"""


def assert_handed_back(db, *receipts):
    for receipt in receipts:
        assert db.status(receipt) == "queued"
        assert db.rows("select attempt, crashes from iii._jobs where id = %s", receipt) == [(0, 0)]
        assert db.outcomes(receipt) == []
    assert db.count("iii.workers") == 0


@BOTH
def test_running_jobs_may_finish_or_step_back_and_no_more_are_claimed(rig, project, db, how):
    rig.write(WATCHER)
    running, watcher = rig.enqueue("transactional"), rig.enqueue("watcher", "watcher")
    worker = rig.start(how, grace=600)
    project.until("job-1")
    rig.until_run(name="watcher")
    worker.terminate()
    db.until(watcher, "queued")

    late = rig.enqueue("quick")
    project.mark("go")
    assert worker.wait(30) == 0
    assert rig.committed_once(running) == 1
    assert_handed_back(db, watcher, late)
    assert len(rig.runs("watcher")) == 1
    assert db.count("iii.state where scope = 'watcher'") == 0


@BOTH
def test_a_last_attempt_that_outlasts_the_grace_is_handed_back(rig, project, db, how):
    db.declare(default={"max_retries": 1})
    rig.write("""
        @iii.function("awaited")
        async def awaited(name):
            started(name)
            await asyncio.sleep(600)
    """)
    receipts = [rig.enqueue("transactional"), rig.enqueue("awaited", "awaited")]
    worker = rig.start(how, grace=0.2)
    project.until("job-1")
    rig.until_run(name="awaited")
    worker.terminate()
    assert worker.wait(30) == 0
    assert_handed_back(db, *receipts)
    assert db.count("effects") == 0


def test_a_handler_that_holds_the_gil_does_not_delay_a_shutdown(rig, project, db):
    rig.write('iii.function("hog")(lambda _: hold_the_gil())')
    receipt, worker = rig.enqueue("hog"), rig.worker("--grace", "0.2")
    project.until("holding")
    worker.terminate()
    assert worker.wait(30) == 0
    assert_handed_back(db, receipt)


@BOTH
def test_a_second_ctrl_c_ends_the_grace(rig, project, db, how):
    rig.write(WATCHER)
    receipt, _ = rig.enqueue("buffered"), rig.enqueue("watcher", "watcher")
    worker = rig.worker("--grace", "600") if how == "supervised" else rig.embedded()
    project.until("job-1")
    rig.until_run(name="watcher")
    os.killpg(worker.pid, signal.SIGINT)
    project.until("stopping")
    assert db.status(receipt) == "running"
    os.killpg(worker.pid, signal.SIGINT)
    assert worker.wait(20) == 0
    assert_handed_back(db, receipt)


def test_a_program_that_ends_lets_its_embedded_worker_finish(rig, project, db):
    rig.write(WATCHER)
    receipt = rig.enqueue("watcher")
    assert rig.embedded("iii.start(); pause_until('job.runs')").wait(30) == 0
    assert_handed_back(db, receipt)


@BOTH
def test_a_claim_that_commits_during_sigterm_is_handed_back(rig, proxy, db, how):
    receipt, claim = rig.enqueue("quick"), proxy.trap("hold_answer", "_exchange")
    worker = rig.start(how, grace=600, **NEVER)
    claim.wait()
    db.until(receipt, "running")
    worker.terminate()
    assert worker.wait(30) == 0
    assert_handed_back(db, receipt)


@BOTH
def test_a_silent_database_does_not_hold_up_a_shutdown(rig, proxy, project, how):
    rig.enqueue("transactional")
    # With so patient a connection, only the deadline of the shutdown can end the wait.
    worker = rig.start(how, grace=0.2, III_DATABASE_URL=f"{proxy.url}&connect_timeout=600")
    project.until("job-1")
    proxy.silence()
    project.mark("go")
    worker.terminate()
    assert worker.wait(30) == 0
    until_logged(worker, "could not sign off")
