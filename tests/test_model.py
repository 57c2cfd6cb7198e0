"""Seeded histories, compared with a model of the FIFO and retry rules.

Each round changes the queue while it is paused, then lets real workers run it dry. The model says
which attempts each group must then have seen, in which order, and how every job stands.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from iii_pgqueue import register_worker
from iii_pgqueue.db import jobs, queues
from iii_pgqueue.sync_async import run
from support import eventually

ATTEMPTS = 3
HANDLERS = """
    def work(payload):
        job = current_job()
        step = payload["script"][job.attempt - 1 :][:1]
        log = iii.state.get("log", payload["g"]) or []
        iii.state.set("log", payload["g"], [*log, job.id])
        if payload["own"]:
            job.connection.execute("select 1")
        if step == ["snooze"] and job.last_progress != job.attempt:
            job.progress(job.attempt)
            raise Snooze(0.005)
        if step == ["fail"]:
            raise ValueError
        if step == ["reject"]:
            raise Reject

    async def work_async(payload):
        await asyncio.sleep(0)
        work(payload)

    iii.register_function("sync", work)
    iii.register_function("async", work_async)
    iii.register_function("report", str)
"""
OUTCOMES = {"fail": "failed", "reject": "rejected", "snooze": "completed", "ok": "completed"}


@dataclass
class Job:
    id: str
    script: list
    key: tuple | None
    status: str = "waiting"
    attempt: int = 0


@dataclass
class Model:
    hold: bool
    groups: dict = field(default_factory=lambda: defaultdict(list))
    attempts: dict = field(default_factory=lambda: defaultdict(list))
    keys: dict = field(default_factory=dict)
    deaths: int = 0

    def having(self, status):
        return [job for group in self.groups.values() for job in group if job.status == status]

    def cancel(self, job):
        job.status = "cancelled"
        self.free_key(job)

    def free_key(self, job):
        if self.keys.get(job.key) is job:
            del self.keys[job.key]

    def drain(self):
        for name, group in self.groups.items():
            for job in group:
                if self.hold and any(each.status == "dead" for each in group):
                    break
                if job.status == "waiting":
                    self.run(name, job)

    def run(self, group, job):
        self.free_key(job)
        for _ in range(ATTEMPTS):
            outcome = OUTCOMES[[*job.script[job.attempt :], "ok"][0]]
            job.attempt += 1
            self.attempts[group].append((job.id, job.attempt, outcome))
            if outcome != "failed":
                break
        job.status = "completed" if outcome == "completed" else "dead"
        self.deaths += job.status == "dead"


def enqueue_some(rng, iii, db, model):
    with db.connect() as connection:
        for _ in range(rng.randrange(1, 6)):
            group, key = str(rng.randrange(6)), rng.choice([None, None, None, "x", "y"])
            script = rng.choices(list(OUTCOMES), [6, 1, 1, 3], k=rng.randrange(7))
            options = {
                "delay": rng.choice([None, None, 0.01]),
                "priority": rng.choice([0, 0, -3, 7]),
                "dedupe_key": key,
            }
            payload = {"g": group, "script": script, "own": rng.random() < 0.3}
            function = rng.choice(["sync", "async"])
            receipt = iii.enqueue(function, payload, queue="q", connection=connection, **options)
            key = key and (function, key)
            if rng.random() < 0.1:
                connection.rollback()
            elif key in model.keys:
                assert receipt == model.keys[key].id
            else:
                job = Job(receipt, script, key)
                model.groups[group].append(job)
                if key:
                    model.keys[key] = job
            connection.commit()


def change(rng, iii, db, model):
    action = rng.choice(["enqueue"] * 3 + ["cancel", "redrive", "redrive", "discard"])
    candidates = model.having("waiting" if action == "cancel" else "dead")
    if action == "enqueue" or not candidates:
        enqueue_some(rng, iii, db, model)
        return
    job = rng.choice(candidates)
    if action == "cancel":
        assert iii.cancel(job.id)
        model.cancel(job)
    else:
        assert run(jobs.resolve_dead(iii.internals.router.pool, action, ids=[job.id])) == 1
        job.status = "waiting" if action == "redrive" else "cancelled"


def observed_attempts(db):
    attempts, ended = defaultdict(list), {}
    for group, *attempt, started_at, finished_at in db.rows("""
        select group_key, job_id::text, a.attempt, outcome, a.started_at, a.finished_at
        from iii.attempts a join iii.job_status on id = job_id
        where queue = 'q' order by a.started_at"""):
        assert started_at >= ended.get(group, started_at)
        ended[group] = finished_at
        attempts[group].append(tuple(attempt))
    return attempts


@pytest.mark.parametrize(("seed", "on_dead_letter"), [*enumerate(["continue", "hold"] * 2)])
def test_workers_do_what_the_model_does(db, project, seed, on_dead_letter):
    rng, model, iii = random.Random(seed), Model(on_dead_letter == "hold"), register_worker(db.url)
    db.declare(
        q={
            "type": "fifo",
            "message_group_field": "g",
            "concurrency": rng.choice([2, 4, 10]),
            "max_retries": ATTEMPTS,
            "backoff_ms": 2,
            "on_dead_letter": on_dead_letter,
            "dead_letter_function": "report",
            "rate_limit": rng.choice([None, "300/s"]),
        }
    )
    project.write(HANDLERS)
    project.worker("--processes", "3", "--log-level", "error")

    def statuses():
        return dict(
            db.rows("""select id::text, case when finished_at is null then 'waiting' else status end
                       from iii.job_status where queue = 'q'""")
        )

    for _ in range(15):
        run(queues.set_paused(iii.internals.router.pool, "q", True))
        for _ in range(8):
            change(rng, iii, db, model)
        run(queues.set_paused(iii.internals.router.pool, "q", False))
        model.drain()
        expected = {job.id: job.status for group in model.groups.values() for job in group}
        eventually(lambda expected=expected: statuses() == expected)
        assert observed_attempts(db) == model.attempts

    for group, attempts in model.attempts.items():
        completed = [receipt for receipt, _, outcome in attempts if outcome == "completed"]
        assert (iii.state.get("log", group) or []) == completed
    assert db.count("iii.job_status where function_id = 'report'") == model.deaths > 0
