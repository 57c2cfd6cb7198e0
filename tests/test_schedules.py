"""Cron schedules, as workers fire them. `test_cron.py` has the calendar."""

from datetime import UTC, datetime, timedelta

import pytest

from iii_pgqueue import InvalidInput, UnknownQueue
from support import eventually

TICKS = "select (metadata ->> 'tick')::timestamptz from iii.job_status order by 1"


def test_each_tick_is_one_job_however_many_workers_run(db, project, kind):
    db.declare(q=kind)
    project.write("""
        iii.schedule("beat", "* * * * * *", "f", {"g": 1})
        iii.function("f", queue="q")(str)
    """)
    worker = project.worker("--processes", "3")
    eventually(lambda: db.count("iii.attempts") >= 3)
    worker.terminate()
    worker.wait(30)
    ticks = db.column(TICKS)
    assert len(set(ticks)) == len(ticks)
    assert db.count("iii.job_status where enqueued_at < (metadata ->> 'tick')::timestamptz") == 0


def test_after_downtime_only_the_latest_missed_tick_fires(iii, db):
    iii.register_function("f", str)
    iii.schedule("yearly", "0 0 1 1 *", "f", timezone="Asia/Tokyo")
    iii.run(burst=True)
    assert db.column(TICKS) == []

    db.rows("update iii._schedules set since = since - interval '5 years', check_at = now()")
    for _ in range(2):
        iii.run(burst=True)
    year = (datetime.now(UTC) + timedelta(hours=9)).year
    assert db.column(TICKS) == [datetime(year - 1, 12, 31, 15, tzinfo=UTC)]
    assert db.count("iii.attempts") == 1


def test_a_schedule_stops_when_no_worker_declares_it(iii, db, project):
    iii.schedule("yearly", "@yearly", "f", queue="default")
    iii.run(burst=True)
    db.rows("update iii._schedules set since = since - interval '5 years', check_at = now()")
    project.write('iii.register_function("f", str)')
    project.burst()
    assert db.column(TICKS) == []


def test_iiis_cron_trigger_may_come_after_the_start(iii, db):
    seen = []
    iii.start()
    iii.register_function("f", seen.append)
    config = {"expression": "* * * * * * *"}
    iii.register_trigger({"type": "cron", "function_id": "f", "config": config})
    eventually(lambda: seen)
    assert seen[0]["trigger"] == "cron"


def test_mistakes_are_refused_early(iii):
    with pytest.raises(InvalidInput, match="cron expression"):
        iii.schedule("s", "61 * * * *", "f")
    with pytest.raises(InvalidInput, match="unknown time zone"):
        iii.schedule("s", "@daily", "f", timezone="Mars/Olympus")
    iii.schedule("s", "@daily", "f", queue="nope")
    with pytest.raises(InvalidInput, match="already declared"):
        iii.schedule("s", "@hourly", "f")
    with pytest.raises(UnknownQueue):
        iii.run(burst=True)
