"""`iii.schedules`, and what stored schedules share with those in code."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from iii_pgqueue import InvalidInput, UnknownQueue, current_job, register_worker
from iii_pgqueue.operations.doctor import examine
from iii_pgqueue.testing import drain
from iii_pgqueue.worker.context import WorkerContext
from iii_pgqueue.worker.scheduler import Scheduler
from support import eventually, index_entries_read, rows_scanned

NEW_YEAR = datetime(datetime.now(UTC).year, 1, 1, tzinfo=UTC)
FIRED = "select metadata ->> 'schedule' from iii.job_status order by 1"


@pytest.fixture
def echo(iii):
    return iii.function("echo")(lambda payload: payload)


def miss_a_tick(db):
    """As if the schedules had been made two years ago, and no worker had run since."""
    db.rows("update iii._schedules set since = now() - interval '2 years', check_at = now()")


def tick(client):
    """One turn of a worker's scheduler, with no job run."""
    context = WorkerContext(client.internals.router.pool.url, client.internals.registry, "test")
    try:
        while Scheduler(context).turn() == 0:
            pass
    finally:
        context.pool.close()


def test_any_worker_fires_a_stored_schedule_with_its_options(iii, db, echo):
    tenant = ["acme"]
    iii.on_enqueue(lambda request: request.metadata.update(tenant=tenant.pop(), traceparent="00"))
    iii.schedules.put("report", "@yearly", echo.using(priority=4).bind({"n": 1.5}))
    other = register_worker(db.url)
    other.run(burst=True)
    assert db.column(FIRED) == []

    miss_a_tick(db)
    for _ in range(2):
        other.run(burst=True)
    schedule = iii.schedules.get("report")
    assert (schedule.last_tick, schedule.payload, schedule.stored) == (NEW_YEAR, {"n": 1.5}, True)
    assert schedule.next_tick == NEW_YEAR.replace(NEW_YEAR.year + 1)
    (job,) = drain(iii)
    assert (job.id, job.result, job.priority) == (schedule.last_job, {"n": 1.5}, 4)
    assert job.metadata == {"schedule": "report", "tick": NEW_YEAR.isoformat(), "tenant": "acme"}


def test_a_running_worker_notices_a_new_schedule(iii, db, echo):
    iii.start()
    asyncio.run(iii.schedules.put_async("beat", "* * * * * *", echo.bind(None)))
    eventually(lambda: db.count("iii.attempts"))


def test_every_call_joins_the_callers_transaction(iii, db, echo):
    with db.connect() as connection:
        iii.schedules.put("s", "@daily", echo.bind(1), connection=connection)
        assert iii.schedules.get("s") is None
        assert iii.schedules.pause("s", connection=connection)
        iii.schedules.run_now("s", connection=connection)
        assert [each.paused for each in iii.schedules.list(connection=connection)] == [True]
        connection.rollback()
    assert (iii.schedules.list(), db.count("iii.job_status"), db.count("iii._jobs")) == ([], 0, 0)


def test_a_failed_attempt_stores_no_schedule(iii, echo):
    @iii.function("sign up")
    def sign_up(name):
        iii.schedules.put(name, "@daily", echo.bind(name))
        assert name == "good"

    sign_up.enqueue_many(["good", "bad"])
    drain(iii, raise_errors=False)
    assert [each.name for each in iii.schedules.list()] == ["good"]


def test_mistakes_are_refused_at_put_and_leave_the_transaction_usable(iii, db, echo):
    db.declare(ordered={"type": "fifo", "message_group_field": "g"})
    iii.schedule("coded", "@daily", echo)
    call = echo.bind({})
    with db.connect() as connection:
        for error, cause, arguments, options in [
            (InvalidInput, "cron expression", ("s", "61 * * * *", call), {}),
            (InvalidInput, "is text, not int", ("s", 5, call), {}),
            (InvalidInput, "no tick in the future", ("s", "0 0 0 1 1 * 2020", call), {}),
            (InvalidInput, "unknown time zone", ("s", "@daily", call), {"timezone": "Mars/Base"}),
            (InvalidInput, "overlap must be", ("s", "@daily", call), {"overlap": "no"}),
            (InvalidInput, "takes a call", ("s", "@daily", echo), {}),
            (InvalidInput, "declared in code", ("coded", "@daily", call), {}),
            (InvalidInput, "run_at", ("s", "@daily", echo.using(run_at=NEW_YEAR).bind(1)), {}),
            (UnknownQueue, "not declared", ("s", "@daily", echo.using(queue="no").bind(1)), {}),
            (InvalidInput, "FIFO queue", ("s", "@daily", echo.using(queue="ordered").bind(1)), {}),
        ]:
            with pytest.raises(error, match=cause):
                iii.schedules.put(*arguments, connection=connection, **options)
        for act in iii.schedules.pause, iii.schedules.resume, iii.schedules.run_now:
            with pytest.raises(InvalidInput, match='"s" does not exist'):
                act("s", connection=connection)
        assert connection.execute("select count(*) from iii.schedules").fetchone() == (0,)


def test_saving_again_loses_no_tick_and_a_new_cron_invents_none(iii, db, echo):
    iii.schedules.put("s", "@yearly", echo.bind("old"))
    miss_a_tick(db)
    iii.schedules.put("s", "@yearly", echo.bind("new"))
    tick(iii)
    assert [job.result for job in drain(iii)] == ["new"]

    miss_a_tick(db)
    iii.schedules.put("s", "0 9 29 2 *", echo.bind("new"), timezone="Asia/Tokyo")
    tick(iii)
    schedule = iii.schedules.get("s")
    assert (schedule.last_tick, db.column(FIRED)) == (NEW_YEAR, ["s"])
    assert f"{schedule.next_tick.astimezone(ZoneInfo('Asia/Tokyo')):%m-%d %H}" == "02-29 09"


def test_changing_a_cron_in_code_shows_no_run_that_never_happened(db):
    for cron in "0 0 1 1 *", "0 0 2 1 *":
        release = register_worker(db.url)
        release.schedule("s", cron, "f", queue="default")
        release.run(burst=True)
        assert db.rows("select cron, last_tick, last_job from iii.schedules") == [
            (cron, None, None)
        ]


def test_next_tick_is_true_in_both_dialects(iii, echo):
    iii.schedule("ours", "0 0 9 * * 1", echo)
    config = {"expression": "0 0 9 * * 1"}
    iii.register_trigger({"type": "cron", "function_id": "echo", "config": config})
    iii.run(burst=True)
    ticks = {each.name: f"{each.next_tick:%a %H:%M}" for each in iii.schedules.list()}
    assert ticks == {"ours": "Mon 09:00", "echo 0 0 9 * * 1": "Sun 09:00"}


@pytest.mark.parametrize("source", ["stored", "code"])
def test_a_tick_is_skipped_while_the_last_job_has_not_ended(iii, db, echo, source):
    if source == "stored":
        iii.schedules.put("s", "@yearly", echo.bind(1), overlap=False)
    else:
        iii.schedule("s", "@yearly", echo, 1, overlap=False)
    first = iii.schedules.run_now("s")
    with pytest.raises(InvalidInput, match=f"{first} has not ended"):
        iii.schedules.run_now("s")
    miss_a_tick(db)
    tick(iii)
    schedule = iii.schedules.get("s")
    assert (schedule.skipped_ticks, schedule.last_skipped_tick) == (1, NEW_YEAR)
    assert [job.id for job in drain(iii)] == [first] == [schedule.last_job]
    tick(iii)
    assert db.column(FIRED) == ["s"]  # a skipped tick is not made up for

    miss_a_tick(db)
    tick(iii)
    assert db.column(FIRED) == ["s", "s"]


def test_a_suspended_job_has_not_ended(iii, db):
    waits = iii.function("waits")(lambda _: current_job().wait_for("go"))
    iii.schedules.put("s", "@yearly", waits.bind(None), overlap=False)
    iii.schedules.run_now("s")
    assert [job.status for job in drain(iii)] == ["suspended"]
    miss_a_tick(db)
    tick(iii)
    assert (iii.schedules.get("s").skipped_ticks, db.column(FIRED)) == (1, ["s"])


def test_a_pause_outlasts_puts_and_deploys_and_each_action_is_audited_once(iii, db, echo):
    iii.schedules.put("stored", "@yearly", echo.bind(1))
    iii.schedule("coded", "@yearly", echo, 2)
    for name in "coded", "stored":
        assert [iii.schedules.pause(name), iii.schedules.pause(name)] == [True, False]
    iii.schedules.put("stored", "@yearly", echo.bind(3))
    miss_a_tick(db)
    iii.run(burst=True)
    assert [(each.paused, each.next_tick) for each in iii.schedules.list()] == [(True, None)] * 2
    for name in "coded", "stored":
        assert [iii.schedules.resume(name), iii.schedules.resume(name)] == [True, False]
        assert iii.schedules.get(name).next_tick.year == NEW_YEAR.year + 1
    iii.run(burst=True)
    assert db.column(FIRED) == []

    receipts = [iii.schedules.run_now(name) for name in ("coded", "stored")]
    drain(iii)
    assert [receipt.result() for receipt in receipts] == [2, 3]
    for client in iii, register_worker(db.url):
        with pytest.raises(InvalidInput, match="declared in code"):
            client.schedules.delete("coded")
    assert [iii.schedules.delete("stored"), iii.schedules.delete("stored")] == [True, False]
    log = "select action || ' ' || (detail ->> 'schedule') from iii.audit_log order by at"
    assert db.column(log) == [
        *(f"{act}_schedule {n}" for act in ("pause", "resume", "run") for n in ("coded", "stored")),
        "delete_schedule stored",
    ]


def test_a_broken_schedule_stops_no_other_says_why_and_recovers(iii, db, echo, caplog):
    db.declare(gone={})
    for name in "good", "locked", "zone":
        iii.schedules.put(name, "@yearly", echo.bind(name))
    iii.schedules.put("queue", "@yearly", echo.using(queue="gone").bind(1))
    iii.schedules.put("key", "@yearly", echo.using(dedupe_key="k").bind(1))
    iii.schedule("hook", "@yearly", echo, "hook")
    tick(iii)
    iii.on_enqueue(lambda request: request.payload != "hook" or 1 / 0)
    db.rows("delete from iii.queues where name = 'gone'")
    db.rows("update iii._schedules set timezone = 'Mars/Base' where name = 'zone'")
    miss_a_tick(db)
    with db.connect() as held:
        iii.schedules.put("locked", "@yearly", echo.bind(1), connection=held)
        echo.enqueue(1, dedupe_key="k", connection=held)
        tick(iii)
        held.rollback()
    assert db.column(FIRED) == ["good"]
    causes = {"queue": "not declared", "zone": "unknown time zone", "key": "lock", "hook": "Zero"}
    for name, cause in causes.items():
        assert cause in iii.schedules.get(name).error
        assert f'schedule "{name}" can\'t fire' in caplog.text
    problems = [each.message for each in examine(db.url, None) if each.check == "schedules"]
    assert any('"zone" can\'t fire: unknown time zone' in each for each in problems)

    db.declare(gone={})
    iii.internals.registry.on_enqueue.clear()
    db.rows("update iii._schedules set timezone = 'UTC', check_at = now()")
    tick(iii)
    assert db.column(FIRED) == ["good", "hook", "key", "locked", "queue", "zone"]
    assert db.count("iii.schedules where error is not null") == 0


@pytest.mark.parametrize("statement", ["delete from iii._schedules", "truncate iii._schedules"])
def test_a_schedule_in_code_comes_back_when_its_row_is_removed(iii, db, echo, statement):
    iii.schedule("s", "@yearly", echo)
    iii.start()
    db.rows(statement)
    assert eventually(lambda: iii.schedules.get("s")).active


def test_an_old_worker_takes_its_schedule_back_only_once_the_new_one_has_gone(iii, db):
    new = register_worker(db.url)
    for client, cron in (iii, "0 0 1 1 *"), (new, "0 0 2 1 *"):
        client.schedule("s", cron, "f", queue="default")
        client.start()
    try:
        iii._embedded.worker._scheduler.turn()
        assert iii.schedules.get("s").cron == "0 0 2 1 *"
    finally:
        new.shutdown(grace=0)
    eventually(lambda: iii.schedules.get("s").cron == "0 0 1 1 *")


def test_code_never_overwrites_a_stored_schedule(iii, db, echo, caplog):
    iii.schedules.put("s", "@yearly", echo.bind("stored"))
    iii.schedule("s", "@daily", echo, "code")
    iii.run(burst=True)
    assert iii.schedules.get("s").payload == "stored"
    assert "a stored schedule has that name" in caplog.text


def test_a_task_is_scheduled_with_typed_arguments(iii):
    @iii.task("bill")
    def bill(amount: Decimal = Decimal(1)) -> Decimal:
        return amount * 2

    iii.schedule("plain", "@daily", bill)
    iii.schedule("dict", "@daily", bill, {"amount": Decimal(2)})
    iii.schedule("call", "@daily", bill.bind(Decimal(3)))
    iii.schedules.put("stored", "@daily", bill.bind(Decimal(4)))
    with pytest.raises(InvalidInput, match="amount"):
        iii.schedule("wrong", "@daily", bill, {"amount": []})
    receipts = [iii.schedules.run_now(name) for name in ("plain", "dict", "call", "stored")]
    drain(iii)
    assert [receipt.result() for receipt in receipts] == list(map(Decimal, (2, 4, 6, 8)))


def test_schedulers_that_race_fire_each_tick_once(iii, db, echo):
    chance = random.Random(7)
    names = [f"{chance.choice(['a%', 'a_', 'é'])}{n}" for n in range(600)]
    with db.connect() as connection:
        for name in names:
            cron = f"{chance.randrange(60)} 0 1 1 *"
            iii.schedules.put(name, cron, echo.bind(name), connection=connection)
    miss_a_tick(db)

    def fire(_):
        # Each undoes the others' hold on their batches, so that they meet on the same rows.
        db.rows("""update iii._schedules set check_at = now()
                   where name in (select name from iii._schedules for update skip locked)""")
        tick(iii)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fire, range(8)))
    fire(None)
    assert sorted(db.column(FIRED)) == sorted(names)
    for prefix in "", "a%", "é1":
        wanted = sorted(name for name in names if name.startswith(prefix))
        assert [each.name for each in iii.schedules.list(prefix)] == wanted


def test_the_limit_is_kept_and_an_idle_turn_reads_almost_nothing(iii, db, echo):
    db.rows("""
        insert into iii._schedules
            (name, cron, timezone, queue, function_id, since, stored, check_at)
        select n, '@yearly', 'UTC', 'default', 'echo', now(), true, now() + interval '1 day'
        from generate_series(1, 99999) n""")
    before = rows_scanned(db, "_schedules")
    tick(iii)
    assert rows_scanned(db, "_schedules") == before
    assert index_entries_read(db, "_schedules_due") <= 2

    client = register_worker(db.url)
    for name in "last", "last", "7":
        client.schedules.put(name, "@daily", echo.bind(1))
    with pytest.raises(InvalidInput, match="limit of 100,000"):
        client.schedules.put("one more", "@daily", echo.bind(1))
    client.schedules.delete("7")
    client.schedules.put("one more", "@daily", echo.bind(1))
    client.shutdown()


def test_the_commands(iii, db, project):
    def cli(*arguments):
        done = project.run("schedules", *arguments)
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    name = "a\x1b[31m"
    cli("put", name, "0 9 * * *", "default", "f", '{"n": 1}', "--timezone", "Asia/Tokyo")
    listed = cli("list", "a")
    assert "09:00:00 JST" in listed
    assert "\x1b" not in listed
    assert iii.job(cli("run-now", name).strip()).payload == {"n": 1}
    assert "now paused" in cli("pause", name)
    assert json.loads(cli("show", name, "--json"))["last_status"] == "queued"
    assert "is resumed" in cli("resume", name)
    assert "is deleted" in cli("delete", name)
    assert "does not exist" in cli("pause", name)

    iii.schedule("old", "@daily", "f", queue="default")
    iii.run(burst=True)
    assert "no live worker declares it" in cli("show", "old")
    assert "--retired" in cli("delete", "old")
    assert "is deleted" in cli("delete", "old", "--retired")
