"""Requests and answers that are lost, late or never come."""

import sys

import pytest

from faults.rig import KINDS, NEVER, QUICK

COMMITS = {"buffered": "_exchange", "transactional": "_complete_job"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["lose_answer", "lose_request", "deliver_late"])
def test_a_connection_that_dies_during_commit_leaves_effects_once(rig, proxy, project, kind, fault):
    rig.db.declare(default={"max_retries": 1, "concurrency": 1})
    receipt = rig.enqueue(kind)
    commit = proxy.trap(fault, COMMITS[kind], receipt)
    project.mark("go")
    rig.worker(**NEVER)
    commit.wait()
    rig.db.until(receipt, "completed")
    commit.release()

    rig.until_working()
    # Only a transaction that never reached its commit has to be run again.
    reruns = kind == "transactional" and fault != "lose_answer"
    assert rig.committed_once(receipt) == len(rig.runs()) == 1 + reruns


def test_a_claim_whose_answer_is_lost_is_not_stranded(rig, proxy, project):
    receipt, claim = rig.enqueue("buffered"), proxy.trap("lose_answer", "_exchange")
    project.mark("go")
    rig.worker(**NEVER)
    claim.wait()
    assert rig.committed_once(receipt) == 1


@pytest.mark.parametrize("routine", ["_exchange", "_rejoin"])
def test_a_call_that_arrives_after_the_worker_has_reconnected_is_void(rig, proxy, project, routine):
    if routine == "_rejoin":
        proxy.trap("lose_request", "_exchange")
    late = proxy.trap("deliver_late", routine)
    rig.worker("--max-running", "1", **NEVER)
    late.wait()
    running = rig.enqueue("buffered")
    project.until("job-1")
    waiting = rig.enqueue("buffered", "next")

    late.release()
    assert (rig.db.status(running), rig.db.status(waiting)) == ("running", "queued")
    project.mark("go")
    assert rig.committed_once(running) == rig.committed_once(waiting) == 1


def test_a_transaction_does_not_wait_for_the_locks_of_its_own_lost_start(rig, proxy, project):
    receipt, begin = rig.enqueue("transactional"), proxy.trap("lose_answer", "_begin")
    project.mark("go")
    rig.worker(**NEVER)
    begin.wait()
    assert rig.committed_once(receipt) == 1


def test_a_lost_connection_in_a_handlers_call_spends_no_attempt(rig, proxy, db):
    rig.write('iii.function("look")(lambda _: iii.job(current_job().id).status)')
    receipt, read = rig.enqueue("look"), proxy.trap("lose_answer", "iii._job(")
    rig.worker()
    read.wait()
    db.until(receipt, "completed")
    assert db.outcomes(receipt) == ["completed"]


def test_a_worker_behind_a_silent_network_is_replaced_and_comes_back(rig, proxy, project, db):
    receipt, cut_off = rig.enqueue("transactional"), rig.worker(**QUICK)
    project.until("job-1")
    proxy.silence()
    other = rig.worker(III_DATABASE_URL=db.url, **QUICK)
    project.until("job-2")
    project.mark("go")
    assert rig.committed_once(receipt) >= 2
    other.terminate()
    other.wait()

    proxy.heal()
    rig.until_working()
    assert "no answer in time" in cut_off.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a socket filter")
def test_a_transaction_whose_packets_vanish_is_run_again(rig, proxy, project):
    receipt = rig.enqueue("transactional")
    # The same limits as our defaults, only shorter.
    rig.worker(III_DATABASE_URL=f"{proxy.url}&tcp_user_timeout=2000&keepalives_idle=1", **NEVER)
    project.until("job-1")
    proxy.drop_packets()
    project.mark("go")
    assert rig.committed_once(receipt) == 2
