"""Topics: subscribing, publishing from Python, SQL and the command line, and iii's words."""

import asyncio
import json
from decimal import Decimal

import psycopg
import pytest

from iii_pgqueue import InvalidInput, Reject, UnknownQueue, current_job, register_worker
from iii_pgqueue.attempt import current
from iii_pgqueue.db import topics
from iii_pgqueue.operations.doctor import examine
from iii_pgqueue.sync_async import run
from iii_pgqueue.testing import drain
from support import eventually

STORED = "select topic, function_id, queue from iii.subscriptions order by 1, 2"


def subscriber(iii, id, topic="orders", **options):
    function = iii.function(id)(lambda payload: [id, payload])
    iii.subscribe(topic, function, **options)
    return function


def test_each_subscriber_has_a_job_with_its_own_fate(iii, db):
    db.declare(mail={"max_retries": 2})
    subscriber(iii, "bill")
    subscriber(iii, "other", topic="refunds")
    iii.subscribe("orders", iii.function("mail", queue="mail")(lambda _: 1 / 0))
    receipts = iii.publish("orders", {"id": 7}, metadata={"by": "test"})
    drain(iii, raise_errors=False)
    bill, mail = map(iii.job, receipts)
    assert (bill.result, bill.attempt) == (["bill", {"id": 7}], 1)
    assert (mail.status, mail.queue, mail.attempt) == ("dead", "mail", 2)
    assert bill.metadata == {"topic": "orders", "by": "test"}
    assert db.count("iii.job_status") == 2
    assert iii.publish("nobody listens", 1) == []


def test_subscriptions_outlive_the_workers_and_serve_other_processes_and_sql(iii, db):
    subscriber(iii, "a")
    subscriber(iii, "b")
    iii.run(burst=True)
    web = register_worker(db.url)
    receipts = asyncio.run(web.publish_async("orders", 1))
    receipts += db.value("select iii.publish('orders', '2')")
    with db.connect() as connection:
        assert len(web.publish("orders", 3, connection=connection)) == 2
        connection.execute("select iii.publish('orders', '4')")
        connection.rollback()
    assert len(drain(iii)) == 4
    assert [iii.wait(each) for each in receipts] == [["a", 1], ["b", 1], ["a", 2], ["b", 2]]
    assert db.value("select iii.publish('nobody listens', '1')") == []
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="topic must have"):
        db.rows("select iii.publish(null, '1')")
    web.shutdown()


def test_a_running_worker_stores_a_late_subscription_and_a_deleted_one(iii, db, monkeypatch):
    monkeypatch.setattr("iii_pgqueue.worker.subscriptions._RECHECK_SECONDS", 0)
    iii.start()
    subscriber(iii, "late")
    assert eventually(lambda: db.rows(STORED)) == [("orders", "late", "default")]
    db.rows("truncate iii._subscriptions")
    assert eventually(lambda: db.rows(STORED)) == [("orders", "late", "default")]


def test_in_a_job_a_publish_commits_with_it_and_opens_no_transaction(iii, db):
    db.declare(q={"backoff_ms": 0})
    subscriber(iii, "a")
    subscriber(iii, "b", queue="q")

    @iii.function("place", queue="q")
    def place(_):
        receipts = iii.publish("orders", current_job().attempt)
        assert current.get().transaction is None
        assert current_job().attempt == 2
        return receipts

    parent = place.enqueue(None)
    iii.run(burst=True)
    assert [iii.wait(each) for each in iii.wait(parent)] == [["a", 2], ["b", 2]]
    assert db.count("iii.job_status where parent_id = %s", parent) == 2
    assert db.count("iii.job_status") == 3


def test_one_subscribers_refusal_refuses_the_whole_message(iii, db):
    db.declare(ordered={"type": "fifo", "message_group_field": "g"})
    subscriber(iii, "a")
    subscriber(iii, "b", queue="ordered")

    @iii.function("careless")
    def careless(_):
        with pytest.raises(InvalidInput, match="subscriber 'b'"):
            iii.publish("orders", {})

    careless.enqueue(None)
    iii.run(burst=True)
    with db.connect() as connection:
        with pytest.raises(InvalidInput, match="topic 'orders', subscriber 'b': FIFO queue"):
            iii.publish("orders", {}, connection=connection)
        connection.execute("select 1")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="FIFO queue"):
        db.rows("select iii.publish('orders', '{}')")
    assert db.rows("select function_id, status from iii.job_status") == [("careless", "completed")]


def test_no_worker_undoes_an_unsubscribe_or_a_move(iii, db, caplog):
    db.declare(q={})
    subscriber(iii, "ended")
    subscriber(iii, "moved")
    iii.run(burst=True)
    pool = iii.internals.router.pool
    assert run(topics.set_subscribed(pool, "orders", "ended", False))
    run(topics.store(pool, [topics.Subscription("orders", "moved", "q")], apply=True))
    iii.run(burst=True)
    assert db.rows(STORED) == [("orders", "moved", "q")]
    assert [iii.job(each).queue for each in iii.publish("orders", 1)] == ["q"]
    assert "was unsubscribed" in caplog.text
    assert 'on queue "q" in the database' in caplog.text


def test_mistakes_are_refused(iii, db):
    function = subscriber(iii, "a", queue="nope")
    with pytest.raises(UnknownQueue, match="nope"):
        iii.run(burst=True)
    with pytest.raises(UnknownQueue, match="nope"):
        iii.publish("orders", 1)
    assert db.rows(STORED) == []
    with pytest.raises(InvalidInput, match="not priority"):
        iii.subscribe("orders", function.using(priority=1))
    with pytest.raises(InvalidInput, match="must be text, not builtin_function"):
        iii.subscribe("orders", print)
    with pytest.raises(InvalidInput, match="not JSON"):
        iii.publish("nobody listens", object())
    with pytest.raises(InvalidInput, match="topic must have"):
        iii.publish("", 1)


def test_a_task_gets_the_messages_fields_as_its_arguments(iii):
    @iii.task("vat")
    def vat(total: Decimal) -> Decimal:
        return total / 5

    iii.subscribe("orders", vat)
    (receipt,) = iii.publish("orders", {"total": Decimal("10.5")})
    drain(iii)
    assert receipt.result() == Decimal("2.1")


def test_doctor_names_a_subscriber_that_nobody_has(iii, db):
    def findings():
        return [
            (each.level, each.message) for each in examine(db.url, None) if each.check == "topics"
        ]

    subscriber(iii, "a")
    iii.start()
    assert [level for level, _ in findings()] == ["ok"]
    db.rows("insert into iii._subscriptions values ('orders', 'removed', 'default')")
    ((level, message),) = findings()
    assert level == "warning"
    assert 'subscriber "removed" of topic "orders" is in no live worker' in message


@pytest.mark.parametrize("how", [drain, lambda iii: iii.run(burst=True)], ids=["drain", "worker"])
def test_iiis_subscriber_runs_only_if_its_condition_does_not_say_false(iii, db, how):
    async def wanted(data):
        if data["verdict"] == "raise":
            raise Reject("no verdict")
        return data["verdict"]

    iii.register_function("wanted", wanted)
    iii.register_function("f", lambda data: "ran")
    for topic, condition in ("t", "wanted"), ("unguarded", None):
        config = {"topic": topic, "condition_function_id": condition}
        iii.register_trigger({"type": "durable:subscriber", "function_id": "f", "config": config})
    for topic, verdict in ("t", True), ("t", False), ("t", None), ("t", 0), ("unguarded", False):
        payload = {"topic": topic, "data": {"verdict": verdict}}
        assert iii.trigger({"function_id": "iii::durable::publish", "payload": payload}) is None
    iii.enqueue("f", {"verdict": False})
    how(iii)
    results = "select result from iii.job_status where status = 'completed' order by id"
    assert db.column(results) == ["ran", None, "ran", "ran", "ran", "ran"]

    (receipt,) = iii.publish("t", {"verdict": "raise"})
    iii.run(burst=True)
    assert (iii.job(receipt).status, iii.job(receipt).last_error) == ("dead", "no verdict")


def test_a_task_that_its_condition_skips_completes(iii):
    @iii.task("count")
    def count() -> int:
        return 1

    iii.register_function("never", lambda _: False)
    config = {"topic": "t", "condition_function_id": "never"}
    iii.register_trigger({"type": "durable:subscriber", "function_id": "count", "config": config})
    iii.publish("t", {})
    assert [(job.status, job.result) for job in drain(iii)] == [("completed", None)]


def test_a_condition_is_not_asked_again_after_a_wait(iii):
    verdicts = [False, True]
    iii.register_function("once", lambda _: verdicts.pop())
    iii.register_function("f", lambda _: current_job().wait_for("go"))
    config = {"topic": "t", "condition_function_id": "once"}
    iii.register_trigger({"type": "durable:subscriber", "function_id": "f", "config": config})
    (receipt,) = iii.publish("t", {})
    drain(iii)
    iii.signal(receipt, "go", "went")
    assert [job.result for job in drain(iii)] == ["went"]


def test_a_step_publishes_once_through_a_failed_attempt(iii, db):
    subscriber(iii, "a")

    @iii.function("place")
    def place(_):
        current_job().once("announce", lambda: iii.publish("orders", 1))
        assert current_job().attempt == 2

    place.enqueue(None)
    drain(iii, raise_errors=False)
    jobs = db.rows("select function_id, status, attempt from iii.job_status order by 1")
    assert jobs == [("a", "completed", 1), ("place", "completed", 2)]


def test_the_commands(iii, db, project):
    def cli(*arguments):
        done = project.run(*arguments)
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    project.write("""
        for name in "a", "b":
            iii.subscribe("orders", iii.function(name)(lambda payload: payload))
    """)
    assert '"b" of topic "orders" was added' in cli("topics", "sync", "jobs")
    assert "now unsubscribed" in cli("topics", "unsubscribe", "orders", "a")
    assert "never a subscriber" in cli("topics", "unsubscribe", "orders", "typo")
    assert "was unsubscribed" in cli("topics", "sync", "jobs")
    assert [row["function_id"] for row in json.loads(cli("topics", "list", "--json"))] == ["b"]
    (receipt,) = cli("publish", "orders", '{"id": 1}').split()
    assert (iii.job(receipt).function_id, iii.job(receipt).payload) == ("b", {"id": 1})
    assert "now subscribed" in cli("topics", "resubscribe", "orders", "a")
    assert cli("topics", "list").count("0 workers") == 2
    assert db.column("select action from iii.audit_log order by at") == ["unsubscribe", "subscribe"]
