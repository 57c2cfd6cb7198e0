"""Seeded histories of a queue with groups, compared with a model of who may run.

The test makes the workers' exchanges itself, with their real cursors, so that it decides when each
attempt ends. After each change it lets them claim until none gets more.
"""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from iii_pgqueue.db import exchange, jobs, workers
from iii_pgqueue.db.attempts import AttemptId, Failure
from iii_pgqueue.sync_async import run
from iii_pgqueue.worker.queue import Queue
from iii_pgqueue.worker.settings import new_id

SLOTS = 5
HOUR = 3600
FUNCTIONS = [["f", "g"], ["f", "g"], ["g", "h"]]  # of each worker; nobody has "x"
ENDINGS = {
    "complete": (None, "ended"),
    "fail": (Failure("failed", "planned"), "delayed"),
    "reject": (Failure("rejected", "planned"), "dead"),
    "snooze": (Failure("snoozed"), "due"),
    "sleep": (Failure("snoozed", seconds=HOUR), "delayed"),
    "stop group": (Failure("snoozed", seconds=HOUR, whole_group=True), "delayed"),
}


@dataclass
class Job:
    group: str
    function: str
    priority: int
    state: str


class Worker:
    def __init__(self, pool, functions):
        self.pool, self.functions, self.id = pool, functions, new_id()
        self.queue, self.held = Queue("q"), {}
        me = workers.Declaration(self.id, self.id, "model", ["q"], functions)
        run(workers.declare(pool, me, joining=True))

    def exchange(self, report=None):
        """Its clock stands still, so that no sweep hides a job that the cursor lost."""
        self.queue.running = len(self.held)
        want = self.queue.want(SLOTS, False, 1.0)
        answer = run(exchange.exchange(self.pool, self.id, 0, report or exchange.Report(), [want]))
        (claim,) = answer.claims
        self.queue.note(want, answer, claim, 1.0, 1.0)
        for job in claim.jobs:
            self.held[job.id] = AttemptId(
                worker=self.id, worker_name="model", job=job.id, claimed=claim.micros
            )
        return claim


class History:
    def __init__(self, iii, db, rng, functions):
        self.iii, self.db, self.rng, self.pool = iii, db, rng, iii.internals.router.pool
        self.jobs, self.starts, self.snoozed, self.seen = {}, Counter(), set(), Counter()
        self.alike = len(set(map(tuple, functions))) == 1
        self.configure()
        self.workers = [Worker(self.pool, each) for each in functions]

    def having(self, state):
        return [receipt for receipt, job in self.jobs.items() if job.state == state]

    def allowed(self):
        running = Counter(self.jobs[receipt].group for receipt in self.having("running"))
        return [
            job
            for job in map(self.jobs.get, self.having("due"))
            if any(job.function in worker.functions for worker in self.workers)
            and job.group not in self.snoozed
            and running[job.group] < (self.concurrency or SLOTS + 1)
            and (not self.rate or self.starts[job.group] < self.rate)
        ]

    def claim(self, worker, report=None):
        claim = worker.exchange(report)
        for job in sorted((self.jobs[each.id] for each in claim.jobs), key=lambda j: -j.priority):
            allowed = self.allowed()
            assert any(job is each for each in allowed), "a job started that was not allowed to"
            if self.alike:
                assert job.priority == max(each.priority for each in allowed)
            job.state = "running"
            self.starts[job.group] += bool(self.rate)
        return bool(claim.jobs) or worker.queue.more

    def settle(self):
        quiet = 0
        while quiet < 2:
            quiet = 0 if sum(map(self.claim, self.workers)) else quiet + 1
        running = len(self.having("running"))
        assert running <= SLOTS
        assert running == SLOTS or not self.allowed(), "a slot is free while an allowed job is due"
        self.seen["held back"] += running < SLOTS and len(self.having("due")) > 0

    def configure(self, limits=True):
        self.concurrency = self.rng.choice([None, 1, 1, 2]) if limits else None
        self.rate = self.rng.choice([None, None, 3, 8]) if limits else None
        self.db.declare(
            q={
                "concurrency": SLOTS,
                "message_group_field": "g",
                "group_concurrency": self.concurrency,
                "group_rate_limit": self.rate and f"{self.rate}/h",
                "max_retries": 1000,
                "backoff_ms": HOUR * 1000,
            }
        )

    def enqueue(self, connection=None, priorities=(0, 0, 0, -1, 4)):
        rng = self.rng
        group, function = str(rng.randrange(6)), rng.choice("ffffgghx")
        priority, delay = rng.choice(priorities), rng.choice([None] * 5 + [HOUR])
        options = {"queue": "q", "priority": priority, "delay": delay, "connection": connection}
        payloads = [{"g": group}] * rng.randrange(1, 4)
        return {
            str(receipt): Job(group, function, priority, "delayed" if delay else "due")
            for receipt in self.iii.enqueue_many(function, payloads, **options)
        }

    def add(self):
        self.jobs |= self.enqueue()

    def add_late(self):
        with self.db.connect() as connection:
            # The lowest, since a cursor finds these one exchange after their commit.
            added = self.enqueue(connection, priorities=[-1])
            self.settle()
            self.end()
        self.jobs |= added

    def end(self, ending=None):
        if busy := [worker for worker in self.workers if worker.held]:
            worker, report = self.rng.choice(busy), exchange.Report()
            attempt = worker.held.pop(self.rng.choice(list(worker.held)))
            ending = ending or self.rng.choices(list(ENDINGS), [24, 3, 4, 4, 2, 0.5])[0]
            job = self.jobs[attempt.job]
            failure, job.state = ENDINGS[ending]
            if ending == "stop group":
                self.snoozed.add(job.group)
            if failure:
                report.failures.append((attempt, failure))
            else:
                report.completed.append(attempt.job)
            self.claim(worker, report)

    def cancel(self):
        if waiting := self.having("due") + self.having("delayed"):
            receipt = self.rng.choice(waiting)
            assert self.iii.cancel(receipt)
            self.jobs[receipt].state = "ended"

    def redrive(self):
        if dead := self.having("dead"):
            assert run(jobs.resolve_dead(self.pool, "redrive", ids=dead)) == len(dead)
            for receipt in dead:
                self.jobs[receipt].state = "due"

    def replace_worker(self):
        gone = self.workers.pop(self.rng.randrange(len(self.workers)))
        run(workers.remove(self.pool, gone.id))
        for receipt in gone.held:
            self.jobs[receipt].state = "due"
        self.workers.append(Worker(self.pool, gone.functions))


@pytest.mark.parametrize("seed", range(4))
def test_workers_run_exactly_what_the_model_allows(iii, db, seed):
    rng = random.Random(seed)
    h = History(iii, db, rng, FUNCTIONS[seed % 2 :][:2])
    steps = {h.add: 10, h.add_late: 1, h.end: 20, h.cancel: 2, h.redrive: 1}
    steps |= {h.replace_worker: 1, h.configure: 1}
    for step in rng.choices(list(steps), list(steps.values()), k=120):
        step()
        h.settle()

    h.configure(limits=False)
    h.settle()
    while h.having("running"):
        h.end("complete")
        h.settle()
    live = db.column("select id::text from iii.job_status where finished_at is null")
    assert sorted(live) == sorted(h.having("due") + h.having("delayed"))
    assert h.seen["held back"]
    assert len(h.having("ended")) > 15


def test_no_start_is_on_record_before_its_group_was_found_to_have_room(iii, db):
    limits = {"group_concurrency": SLOTS, "group_rate_limit": "100/h"}
    db.declare(q={"message_group_field": "g", **limits})
    iii.enqueue_many("f", [{"g": g} for g in "abbbbbb"], queue="q")
    db.rows("""
        create table turns (at timestamptz);
        create function note() returns trigger language plpgsql as $$
        begin insert into public.turns values (clock_timestamp()); return null; end $$;
        create trigger note after update on iii._groups execute function note()""")

    claim = Worker(iii.internals.router.pool, ["f"]).exchange()

    assert len(claim.jobs) == SLOTS
    assert db.value("select count(*) from turns") > 1
    assert claim.micros >= db.value("select iii._micros(max(at)) from turns")
    assert db.column("""select iii._micros(started_at) from iii._jobs where worker is not null
                        union select iii._micros(at) from iii._group_starts""") == [claim.micros]
