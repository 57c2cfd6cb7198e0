"""Guarantee 5: limits hold across all workers, which share them."""

import pytest

from support import eventually

PEAK = """
    select max(running) from (
        select sum(step) over (order by at, step) as running
        from iii.attempts, lateral (values (started_at, 1), (finished_at, -1)) steps (at, step)
    ) levels"""
HANDLERS = """
    iii.register_function("nap", lambda _: time.sleep(0.01))
    iii.register_function("wait", lambda name: pause_until(name))
    iii.register_function("noop", lambda _: None)
"""


def start(project, db, processes, *arguments):
    project.write(HANDLERS)
    project.worker("--processes", str(processes), *arguments)
    eventually(lambda: db.count("iii.workers") == processes)


def running(db):
    return db.count("iii.job_status where status = 'running'")


@pytest.mark.parametrize("concurrency", [2, 9])
def test_workers_share_the_limit_and_never_exceed_it(iii, db, project, concurrency, kind):
    db.declare(q={"concurrency": concurrency} | kind)
    start(project, db, 3)
    jobs = 120 * concurrency
    iii.enqueue_many("nap", ({"g": n % 50} for n in range(jobs)), queue="q")
    db.until_drained()
    assert db.value(PEAK) == concurrency
    shares = db.column("select count(*) from iii.attempts group by worker")
    assert len(shares) == 3 and min(shares) > jobs / 12


def test_max_running_caps_a_process_and_starves_no_queue(iii, db, project):
    db.declare(a={}, b={}, c={})
    iii.enqueue_many("nap", range(3000), queue="a")
    iii.enqueue_many("nap", range(3000), queue="b")
    start(project, db, 1, "--max-running", "2")
    iii.wait(iii.enqueue("nap", 0, queue="c"), 30)
    eventually(lambda: db.count("iii.job_status where finished_at is not null and queue = 'b'") > 9)
    assert db.count("iii.job_status where status = 'queued' and queue = 'a'") > 1000
    assert db.value(PEAK) == 2


def test_a_changed_limit_reaches_running_workers(iii, db, project):
    db.declare(q={"concurrency": 2, "poll_interval_ms": 600_000})
    start(project, db, 2)
    iii.enqueue_many("wait", ["go"] * 20, queue="q")
    eventually(lambda: running(db) == 2)
    db.declare(q={"concurrency": 7, "poll_interval_ms": 600_000})
    eventually(lambda: running(db) == 7)
    project.mark("go")
    db.until_drained()
    assert db.value(PEAK) == 7


def test_a_starting_worker_does_not_undo_a_deploy(db, project):
    db.declare(q={"concurrency": 7})
    project.write(HANDLERS)
    (project.folder / "iii-config.yaml").write_text("queue_configs: {q: {concurrency: 2}, new: {}}")
    assert "concurrency is 7 in the database" in project.burst().stderr
    limits = dict(db.rows("select name, concurrency from iii.queues"))
    assert limits == {"default": 10, "q": 7, "new": 10}


def test_no_window_has_more_starts_than_the_rate_limit(iii, db, project, kind):
    db.declare(q={"rate_limit": "40/s", "poll_interval_ms": 600_000} | kind)
    start(project, db, 2)
    iii.enqueue_many("noop", ({"g": n % 7} for n in range(100)), queue="q")
    db.until_drained()
    busiest = """select max(n) from (
        select count(*) over (order by started_at range between current row and '1 s' following) n
        from iii.attempts) windows"""
    assert db.value(busiest) <= 40


def test_no_wake_up_is_missed(iii, db, project):
    db.declare(q={"poll_interval_ms": 600_000, "concurrency": 1})
    start(project, db, 2, "--max-running", "1")
    with db.connect() as connection:
        for n in range(60):
            made = iii.enqueue_many("noop", range(n % 4 + 1), queue="q", connection=connection)
            connection.commit()
            iii.wait(made[-1], 30)
    assert db.count("iii.attempts") == 150
