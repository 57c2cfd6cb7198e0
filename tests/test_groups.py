"""Groups on a standard queue: turns, and the limits of each group."""

import re
import threading
import time
from collections import Counter
from itertools import pairwise

import psycopg
import pytest

from iii_pgqueue import ConfigError, Reject, Snooze, current_job
from iii_pgqueue.config import load_config
from iii_pgqueue.db import jobs
from iii_pgqueue.sync_async import run
from iii_pgqueue.testing import drain
from support import eventually, index_entries_read

FAIR = {"message_group_field": "g"}


@pytest.fixture
def ran(iii):
    """The payloads that the function `f` was called with, in order."""
    ran = []
    iii.function("f", queue="q")(lambda payload: ran.append(payload))
    return ran


def add(iii, groups, **options):
    return iii.enqueue_many("f", [{"g": g} for g in groups], queue="q", **options)


def order(ran):
    return "".join(payload.get("g") or "-" for payload in ran)


def started(db):
    return "".join(
        db.column("""select group_key from iii.job_status
                     where started_at is not null order by started_at, id""")
    )


@pytest.mark.parametrize("how", ["worker", "drain"])
def test_groups_take_turns_and_leave_no_row(iii, db, ran, how):
    db.declare(q={**FAIR, "concurrency": 1})
    for groups in ("aaaaa", "bb", "c", [None, None]):
        add(iii, groups)
    iii.run(burst=True) if how == "worker" else drain(iii)
    assert order(ran) == "abc-ab-aaa"
    assert db.count("iii._groups") == db.count("iii._group_checks") == 0


def test_a_higher_priority_goes_first_and_a_delayed_job_delays_nobody(iii, db, ran):
    db.declare(q={**FAIR, "group_concurrency": 1})
    add(iii, "a", delay=3600, priority=9)
    add(iii, "aa")
    add(iii, "bbb")
    add(iii, "cc", priority=5)
    add(iii, "b", priority=7)
    add(iii, "d", priority=-1)
    drain(iii)
    assert order(ran) == "bccababbd"
    drain(iii, scheduled=True)
    assert order(ran) == "bccababbda"


def test_the_group_option_overrides_the_field(iii, db, ran):
    db.declare(q=FAIR, line={**FAIR, "type": "fifo"}, plain={})
    for queue in ("q", "line", "plain"):
        assert iii.job(iii.enqueue("f", {"g": "a"}, queue=queue, group=7)).group_key == "7"
        assert iii.job(iii.enqueue("f", None, queue=queue, group="x")).group_key == "x"
    long = add(iii, ["\\" * 600 + end for end in "aab"])
    assert len({iii.job(receipt).group_key for receipt in long}) == 2
    iii.run(burst=True)
    assert len(ran) == 9


def test_a_lone_group_uses_every_slot(iii, db):
    db.declare(q={**FAIR, "concurrency": 8})
    together = threading.Barrier(8)
    iii.function("f", queue="q")(lambda _: together.wait(30))
    add(iii, "aaaaaaab")
    iii.run(burst=True)
    assert db.count("iii.job_status where status = 'completed' and attempt = 1") == 8


def test_a_group_at_its_concurrency_leaves_its_slots_to_others(iii, db):
    db.declare(q={**FAIR, "group_concurrency": 2})
    go = threading.Event()
    iii.function("f", queue="q")(lambda p: p["g"] == "a" and go.wait(30))
    waiting = add(iii, "a" * 20)[-1]
    iii.start()
    iii.wait(add(iii, "bbbbbb")[-1], 30)
    stats = "select jobs, running, due, limited_by from iii.group_stats where group_key = 'a'"
    assert db.rows(stats) == [(20, 2, 18, "group_concurrency")]
    go.set()
    iii.wait(waiting, 30)


def test_a_rate_limit_holds_one_group_and_can_be_lifted(iii, db, ran, kind):
    db.declare(q={**FAIR, **kind, "group_rate_limit": "2/h"})
    add(iii, "aaaaab")
    iii.start()
    eventually(lambda: Counter(order(ran)) == {"a": 2, "b": 1})
    iii.wait(add(iii, "b")[0], 30)
    assert db.rows("select group_key, due, limited_by from iii.group_stats") == [
        ("a", 3, "group_rate_limit")
    ]
    db.declare(q={**FAIR, **kind, "group_rate_limit": "3/h"})
    iii.wait(add(iii, "c")[0], 30)
    eventually(lambda: order(ran).count("a") == 3)
    db.declare(q={**FAIR, **kind})
    db.until_drained()
    assert order(ran).count("a") == 5


def test_a_snooze_stops_one_group_even_if_its_job_is_cancelled(iii, db, kind):
    db.declare(q={**FAIR, **kind, "concurrency": 1})

    @iii.function("f", queue="q")
    def snooze(payload):
        if payload.get("snooze"):
            raise Snooze(3600, whole_group=True)

    first = iii.enqueue("f", {"g": "a", "snooze": True})
    rest = add(iii, "aabb")
    drain(iii)
    assert iii.cancel(first)
    iii.run(burst=True)
    assert started(db) == "bb"
    assert db.column("select limited_by from iii.group_stats") == ["snooze"]
    drain(iii, scheduled=True)
    assert {db.status(receipt) for receipt in rest} == {"completed"}


def test_a_group_goes_on_when_its_snooze_ends(iii, db):
    db.declare(q={**FAIR, "concurrency": 1, "poll_interval_ms": 3_600_000})
    times = []

    @iii.function("f", queue="q")
    def snooze(_):
        times.append(time.monotonic())
        if len(times) == 1:
            raise Snooze(0.2, whole_group=True)

    add(iii, "aa")
    iii.start()
    db.until_drained()
    assert times[1] - times[0] >= 0.2


def test_a_job_that_cannot_run_holds_up_no_other_of_its_group(iii, db, ran):
    """It has no handler, waits for a retry, or is being cancelled."""
    db.declare(q={**FAIR, "group_concurrency": 1, "backoff_ms": 3_600_000})
    iii.function("fail", queue="q")(lambda _: 1 / 0)
    iii.enqueue("unknown", {"g": "a"}, queue="q", priority=5)
    iii.enqueue("unknown", {"g": "a"}, queue="q")
    iii.enqueue("fail", {"g": "a"})
    locked, *rest = add(iii, "aaa")
    with db.connect() as connection:
        assert iii.cancel(locked, connection=connection)
        iii.start()
        iii.wait(rest[-1], 30)
        connection.rollback()
    iii.wait(locked, 5)


def test_a_redriven_job_takes_its_turn(iii, db):
    db.declare(q={**FAIR, "group_concurrency": 1})

    @iii.function("f", queue="q")
    def reject_once(_):
        if current_job().attempt == 1:
            raise Reject

    add(iii, "aab")
    iii.run(burst=True)
    assert run(jobs.resolve_dead(iii.internals.router.pool, "redrive", queue="q")) == 3
    assert [job.group_key for job in drain(iii)] in (list("aba"), list("baa"))


def test_one_group_s_many_checks_keep_no_other_waiting(iii, db, ran):
    db.declare(q={**FAIR, "concurrency": 1})
    flood = "select iii.enqueue('q', 'f', '{\"g\": \"%s\"}') from generate_series(1, %s)"
    for group, count in (("m", 1200), ("a", 1), ("z", 1), ("m", 600)):
        db.rows(flood % (group, count))
    iii.start()
    eventually(lambda: len(ran) >= 3)
    assert sorted(order(ran[:3])) == ["a", "m", "z"]


def test_the_keys_change_on_a_busy_queue(iii, db, ran):
    changes = [
        {},
        FAIR,
        {**FAIR, "group_concurrency": 1, "group_rate_limit": "5/h"},
        {"message_group_field": "other", "group_concurrency": 3},
        {},
        {"group_concurrency": 2},
        {**FAIR, "group_rate_limit": "1/h"},
        {},
    ]
    db.declare(q={})
    iii.start()
    with db.connect() as late:
        for turn, keys in enumerate(changes):
            payloads = [{"g": n % 7, "n": (turn, n)} for n in range(100)]
            iii.enqueue_many("f", payloads[:80], priority=turn % 2)
            iii.enqueue_many("f", payloads[80:90], delay=0.1)
            iii.enqueue_many("f", payloads[90:], connection=late)
            db.declare(q=keys)
            late.commit()
    db.until_drained()
    assert len(ran) == len({tuple(payload["n"]) for payload in ran}) == 800
    eventually(lambda: db.count("iii._groups") == db.count("iii._group_checks") == 0)


def test_jobs_from_before_the_key_take_turns(iii, db, ran):
    db.declare(q={"concurrency": 1})
    add(iii, "aaaabb")
    db.declare(q={**FAIR, "concurrency": 1})
    iii.run(burst=True)
    assert all(one != other for one, other in pairwise(order(ran)[:4]))


def test_a_drain_under_an_old_snapshot_walks_no_dead_entries(iii, db):
    """Half of the jobs enqueue another, so the groups are checked as they drain."""
    db.declare(q={**FAIR, "group_concurrency": 4})
    ran = []

    @iii.function("f", queue="q")
    def work(payload):
        ran.append(payload)
        if "last" not in payload:
            work.enqueue({**payload, "last": True})

    with db.connect() as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("select count(*) from iii.queues")
        add(iii, "ab" * 300)
        iii.run(burst=True)
    iii.shutdown()
    indexes = ("_jobs_turns", "_jobs_groups", "_jobs_ready", "_groups_pkey", "_groups_line")
    read = {index: index_entries_read(db, index) for index in indexes}
    assert len(ran) == 1200
    assert sum(read.values()) < 50 * 1200, read


def test_a_fifo_group_has_no_concurrency():
    with pytest.raises(ConfigError, match="one job at a time"):
        load_config({"queue_configs": {"q": {"type": "fifo", "group_concurrency": 2}}})


def test_a_suspended_parent_leaves_its_group_s_slot_to_its_children(iii, db):
    db.declare(q={**FAIR, "group_concurrency": 1, "poll_interval_ms": 3_600_000})
    child = iii.function("child", queue="q")(lambda payload: payload["n"])

    @iii.function("parent", queue="q")
    def parent(_):
        job = current_job()
        numbers = job.gather("all", [child.bind({"g": "a", "n": n}) for n in range(5)])
        job.sleep("rest", 0.05)
        return [sum(numbers), job.wait_for("go")]

    receipt = parent.enqueue({"g": "a"})
    iii.start()
    eventually(lambda: db.count("iii._jobs where wait_step = 'go' and worker is null"))
    assert iii.wait(child.enqueue({"g": "a", "n": 7}), 30) == 7
    iii.signal(receipt, "go", "now")
    assert iii.wait(receipt, 30) == [10, "now"]


def test_duplicates_and_expired_jobs_hold_up_no_group(iii, db, ran):
    db.declare(q={**FAIR, "group_concurrency": 1})
    expired = iii.enqueue("f", {"g": "a"}, expires_in=0.001)
    keyed = iii.enqueue("f", {"g": "a", "n": 1}, dedupe_key="k")
    with db.connect() as connection:
        assert iii.enqueue("f", {"g": "a"}, dedupe_key="k", connection=connection) == keyed
        iii.start()
        iii.wait(iii.enqueue("f", {"g": "a", "n": 2}), 30)
    iii.wait(keyed, 30)
    assert ([payload["n"] for payload in ran], db.status(expired)) == ([2, 1], "cancelled")


def test_a_job_that_kills_its_process_leaves_its_group_the_slot(iii, db, project):
    db.declare(q={**FAIR, "group_concurrency": 1, "max_retries": 1})
    project.write('iii.function("f", queue="q")(lambda p: p["g"] and p.get("die") and os._exit(1))')
    fatal = iii.enqueue("f", {"g": "a", "die": True}, queue="q")
    add(iii, "aab")
    project.worker()
    db.until_drained()
    assert db.outcomes(fatal) == ["crashed"]
    assert db.count("iii.job_status where status = 'completed'") == 3


def test_status_and_jobs_show_name_the_limit(iii, db, ran, project):
    db.declare(q={**FAIR, "group_rate_limit": "1/h"})
    first, _, waiting = add(iii, ["acme\x1b[31m"] * 3)
    iii.start()
    iii.wait(first, 30)
    assert re.search(
        r"q +acme\S+ +2 +0 +2 .* group_rate_limit", status := project.run("status").stdout
    )
    assert "\x1b" not in status
    assert "is at its group_rate_limit of 1/h until" in project.run("jobs", "show", waiting).stdout
