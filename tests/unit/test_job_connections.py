"""The sharing of a process's connections among its queues."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from iii_pgqueue.attempt.connections import JobConnections
from iii_pgqueue.sync_async import StallsLoop, run


class Job:
    revoked = None

    def __init__(self, connections, queue):
        self.claim = SimpleNamespace(queue=queue)
        self._taking = connections.take(self)
        self._step = next(self._taking, None)
        if isinstance(self._step, StallsLoop):
            self._step = next(self._taking, None)

    @property
    def has_turn(self):
        if self._step is not None and self._step.future.done():
            self._step = next(self._taking, None)
        return self._step is None


def test_a_queue_that_holds_none_gets_one_beyond_the_limit():
    connections = JobConnections(32)
    jobs = [Job(connections, queue) for queue in "a" * 50 + "bbcc"]
    assert Counter(job.claim.queue for job in jobs if job.has_turn) == {"a": 32, "b": 1, "c": 1}


def test_a_job_that_has_a_turn_never_waits_for_a_second():
    connections = JobConnections(1)
    first, second = Job(connections, "a"), Job(connections, "a")
    run(connections.take(first))
    connections.give_back(first)
    assert not second.has_turn
    connections.give_back(first)
    assert second.has_turn


def test_after_a_refusal_jobs_leave_room_on_the_server():
    connections = JobConnections(32)
    jobs = [Job(connections, "a") for _ in range(10)]
    connections.refused("too many", connected=10)
    waiter = Job(connections, "a")
    for job in jobs[:4]:
        assert not waiter.has_turn
        connections.give_back(job)
    assert waiter.has_turn


@pytest.mark.parametrize("seed", range(30))
def test_the_limit_holds_no_queue_is_shut_out_and_all_get_a_turn(seed):
    random = Random(seed)
    limit = random.randint(1, 40)
    names = range(random.randint(1, 10))
    connections, jobs = JobConnections(limit), []
    for _ in range(200):
        holders = [job for job in jobs if job.has_turn]
        if holders and random.random() < 0.35:
            jobs.remove(job := random.choice(holders))
            connections.give_back(job)
        else:
            jobs.append(Job(connections, random.choice([0, 0, random.choice(names)])))
        held = Counter(job.claim.queue for job in jobs if job.has_turn)
        assert held.total() < limit + len(names)
        assert all(held[job.claim.queue] for job in jobs)
    while jobs:
        jobs.remove(job := next(job for job in jobs if job.has_turn))
        connections.give_back(job)
