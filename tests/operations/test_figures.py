"""The charts, `iii.job_stats` and the metrics agree with SQL over the jobs' own rows."""

import html
import re
from datetime import timedelta
from decimal import ROUND_CEILING, Context, Decimal

import pytest
from operating import add_history
from prometheus_client.parser import text_string_to_metric_families

from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.operations.metrics import Metrics
from iii_pgqueue.operations.wording import duration
from support import doc_blocks, eventually

# From the public views alone. A first attempt is due when its job is enqueued.
TRUTH = """
    select count(*) filter (where outcome = 'completed'),
           count(*) filter (where outcome <> 'completed'),
           percentile_disc(0.95) within group (order by a.started_at - enqueued_at),
           percentile_disc(0.95) within group (order by a.finished_at - a.started_at)
    from iii.attempts a join iii.job_status on id = job_id where queue = coalesce(%s, queue)"""


def rounded_up(time):
    ms = max(-(-time // timedelta(milliseconds=1)), 1)
    return timedelta(milliseconds=int(Context(2, ROUND_CEILING).plus(Decimal(ms))))


def count(db):
    while db.value("select iii._count_attempts()"):
        pass


def stats(db, columns, queue="default", period="hour"):
    query = f"select {columns} from iii.job_stats where (queue, period) = (%s, %s)"
    return db.rows(f"{query} and function_id is null", queue, period)


def headlines(page):
    return re.findall(r"<strong title=.In the last \w+.>(.*?)<", html.unescape(page.text))


def test_a_drained_backlog_and_a_fifo_queue(iii, db, web, cli):
    fifo = {"type": "fifo", "message_group_field": "g", "max_retries": 1}
    db.declare(default={"max_retries": 1}, fifo=fifo)
    work = iii.function("work")(lambda payload: 1 / payload["n"])
    work.enqueue_many({"n": n % 3} for n in range(420))
    work.enqueue_many(({"n": 1, "g": n % 2} for n in range(40)), queue="fifo")
    age = "(seq % 19 + 72 * (queue = 'fifo')::integer) * interval '1 s'"
    db.rows(f"update iii._jobs set run_at = run_at - {age}, enqueued_at = run_at - {age}")
    iii.run(burst=True)
    assert "Discarded 140" in cli("dlq", "discard", "--all", "--yes")

    def shown():
        paths = {None: "/?", "default": "/queue?queue=default&", "fifo": "/queue?queue=fifo&"}
        return {
            (queue, period): headlines(web.get(f"{path}period={period}"))
            for queue, path in paths.items()
            for period in ("hour", "week")
        }

    before = shown()
    count(db)
    assert shown() == before
    for queue in "default", "fifo":
        ((completed, failed, wait, run),) = db.rows(TRUTH, queue)
        ((*counts, p95, longest, run_p95, longest_run),) = stats(
            db, "completed, failed, died, wait_p95, wait_max, run_p95, run_max", queue
        )
        assert counts == [completed, failed, failed]
        assert (p95, run_p95) == (min(rounded_up(wait), longest), min(rounded_up(run), longest_run))
        times = [duration(each.total_seconds()) for each in (p95, run_p95)]
        assert (
            before[queue, "hour"] == before[queue, "week"] == [f"{completed}", f"{failed}", *times]
        )
    assert before[None, "hour"][:2] == ["320", "140"]
    assert stats(db, "wait_p95 >= '89 s'", "fifo") == [(True,)]
    assert "140 fatal" in web.get("/").text
    assert web.get("/?period=year").status_code == 400

    text = Metrics(Reports(Pool(db.url)), "1").text().decode()
    found = {
        (sample.name, sample.labels.get("le")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("queue") == "default"
    }
    names = "jobs_completed_total", "attempts_failed_total", "jobs_died_total"
    assert [found[f"iii_{name}", None] for name in names] == [280, 140, 140]
    quick = db.count("""iii.attempts a join iii.job_status on id = job_id
                        where queue = 'default' and a.started_at - enqueued_at <= '10 s'""")
    assert found["iii_attempt_wait_seconds_bucket", "10.0"] == quick
    assert found["iii_attempt_run_seconds_count", None] == 420


def test_each_bar_is_its_steps_jobs(db):
    add_history(db, 25_000, every="25 s", ago="7 days 8 hours")
    db.rows("update iii._finished set run_at = run_at - payload::int % 977 * interval '37 ms'")
    count(db)
    for period in "hour", "day", "week":
        history = Reports(Pool(db.url)).history(period)
        truth = db.rows(
            """select floor(extract(epoch from finished_at - %s::timestamptz) / %s), count(*),
                      percentile_disc(0.95) within group (order by started_at - run_at),
                      max(started_at - run_at)
               from iii.job_status where finished_at >= %s group by 1 order by 1""",
            *(history["start"], history["step"], history["start"]),
        )
        assert [(p["step"], p["completed"], p["wait_p95"]) for p in history["points"]] == [
            (step, jobs, pytest.approx(min(rounded_up(p95), longest).total_seconds()))
            for step, jobs, p95, longest in truth
        ]
    assert history["total"]["completed"] > 23_000


def test_jobs_that_are_not_kept_are_counted(iii, db):
    db.declare(default={"keep_completed_days": 0, "backoff_ms": 0})
    tries = iter([0] * 5 + [1] * 50)
    iii.function("f")(lambda _: 1 / next(tries)).enqueue_many(range(50))
    iii.run(burst=True)
    eventually(lambda: db.value("select iii._purge('{}')") and not db.count("iii.job_status"))
    ((completed, failed, died),) = stats(db, "completed, failed, died")
    assert (completed + died, failed) == (50, 5)


def test_a_commit_that_comes_late_is_counted_once(iii, db):
    db.declare(default={"keep_completed_days": 0})
    late, early = iii.enqueue_many("f", [1, 2], queue="default")
    db.rows("update iii._jobs set started_at = now()")
    complete = "select iii._end_jobs_unlocked(array[%s::uuid], 'completed')"
    with db.connect() as slow:
        slow.execute(complete, [late])
        db.rows(complete, early)
        for _ in range(3):
            db.rows("select iii._purge('{}')")
        assert stats(db, "completed") == [(1,)]
    for _ in range(2):
        db.rows("select iii._purge('{}')")
        assert stats(db, "completed") == [(2,)]
    assert db.count("iii.job_status") == 0


def test_counting_goes_on_though_some_transaction_is_always_writing(db):
    add_history(db, 3)
    with db.connect() as first, db.connect() as second:
        for writer, other in (first, second), (second, first):
            writer.execute("lock iii._finished in row exclusive mode")
            other.commit()
            count(db)
        assert db.value("select sum(completed) from iii._figures where period = 'ever'") == 3


def test_an_auditor_needs_only_the_view(db, reader_url):
    add_history(db, 3)
    role = re.search(r"reader_\w+", reader_url)[0]
    db.rows(f"revoke all on all tables in schema iii from {role}")
    db.rows(f"grant select on iii.job_stats to {role}")
    assert stats(type(db)(reader_url), "completed, wait_p50") == [(3, timedelta(seconds=2))]
    assert type(db)(reader_url).rows(*doc_blocks("figures.md", "sql"))[0][:2] == ("default", 3)


def test_a_page_says_when_workers_have_yet_to_count(db, web):
    db.rows("create or replace function iii._most_uncounted() returns integer return 5")
    add_history(db, 8)
    page = web.get("/")
    assert (headlines(page)[0], "jobs are missing" in page.text) == ("5", True)
    count(db)
    page = web.get("/")
    assert (headlines(page)[0], "jobs are missing" in page.text) == ("8", False)
