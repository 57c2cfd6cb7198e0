"""`once` and `progress`: what commits at once, and outlives a failed attempt."""

import threading

import pytest

from iii_pgqueue import Revoked, current_job
from support import eventually

HANDLERS = """
    def charge():
        with open("charges", "a") as file:
            print(current_job().id, file=file)
        return {"charge": current_job().attempt}

    def finish(job, charged):
        if job.attempt < 3:
            raise ValueError
        return [charged, job.last_progress]

    @iii.function("sync", queue="q")
    def plain(_):
        job = current_job()
        job.connection.execute("select 1")
        charged = job.once("charge", charge)
        job.progress((job.last_progress or 0) + 1)
        return finish(job, charged)

    @iii.function("async", queue="q")
    async def awaited(_):
        async def charge_async():
            return charge()

        job = current_job()
        charged = await job.once_async("charge", charge_async)
        await job.progress_async((job.last_progress or 0) + 1)
        return finish(job, charged)

    @iii.function("export", queue="q")
    def export(_):
        job = current_job()
        if job.last_progress:
            return job.last_progress
        job.progress({"row": 500})
        while not job.stopping:
            time.sleep(0.01)
        raise Snooze(0)
"""


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_retry_repeats_no_finished_step(iii, db, project, kind, style):
    db.declare(q=kind | {"backoff_ms": 0})
    project.write(HANDLERS)
    made = iii.enqueue_many(style, ({"g": n % 4} for n in range(20)), queue="q")
    project.burst("--processes", "2")
    assert list(map(iii.wait, made)) == [[{"charge": 1}, 3]] * 20
    assert sorted((project.folder / "charges").read_text().split()) == sorted(made)


def test_an_export_resumes_after_a_deploy(iii, db, project, kind):
    db.declare(q=kind)
    project.write(HANDLERS)
    old = project.worker()
    receipt = iii.enqueue("export", {"g": 1}, queue="q")
    eventually(lambda: iii.job(receipt).progress)
    old.terminate()
    assert old.wait(30) == 0
    project.burst()
    assert (iii.wait(receipt), iii.job(receipt).attempt) == ({"row": 500}, 1)


def test_steps_and_progress_are_fenced(iii, db):
    refused, done = [], threading.Event()

    def lose_the_claim():
        db.rows("update iii._jobs set worker = 1")

    @iii.function("f")
    def handler(_):
        job = current_job()
        calls = [
            lambda: job.once("during", lose_the_claim),
            lambda: job.once("after", lambda: refused.append("called")),
            lambda: job.progress(1),
        ]
        for call in calls:
            try:
                call()
            except Revoked:
                refused.append(True)
        done.set()

    receipt = handler.enqueue(None)
    iii.start()
    assert done.wait(30)
    assert refused == [True] * 3
    assert (db.count("iii._steps"), iii.job(receipt).progress) == (0, None)


def test_progress_waits_out_a_cancel_that_rolls_back(iii, db):
    started, locked = threading.Event(), threading.Event()

    @iii.function("f")
    def handler(_):
        started.set()
        locked.wait(30)
        current_job().progress(1)

    receipt = handler.enqueue(None)
    iii.start()
    assert started.wait(30)
    with db.connect() as connection:
        iii.cancel(receipt, running=True, connection=connection)
        locked.set()
        waits = "select max(waitstart) from pg_locks where not granted"
        first = eventually(lambda: db.value(waits))
        eventually(lambda: (db.value(waits) or first) > first)
        connection.rollback()
    iii.wait(receipt, 30)
    assert db.outcomes(receipt) == ["completed"]
