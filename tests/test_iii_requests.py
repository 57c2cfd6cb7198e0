"""Each key of iii's requests does what it does in iii, or is refused by name."""

import pytest

from iii_pgqueue import InvalidInput, TriggerAction
from iii_pgqueue.testing import drain

ENQUEUE = TriggerAction.Enqueue(queue="default")
CRON = {"type": "cron", "function_id": "f", "config": {"expression": "0 0 0 1 1 * *"}}
SUBSCRIBER = {"type": "durable:subscriber", "function_id": "f", "config": {"topic": "t"}}


def configured(trigger, **config):
    return trigger | {"config": trigger["config"] | config}


@pytest.mark.parametrize(
    ("stored", "path", "values", "expected"),
    [
        (None, "text", ["Hel", "lo"], {"text": "Hello"}),
        ({}, ["text"], ["Hel", "lo"], {"text": "Hello"}),
        ({"text": None}, "text", ["Hel", "lo"], {"text": "Hello"}),
        (None, "", ["Hel", "lo"], "Hello"),
        ({}, ["a", "b"], ["Hel", "lo"], {"a": {"b": ["Hel", "lo"]}}),
        ({"a": {"b": None}}, ["a", "b"], ["Hel", "lo"], {"a": {"b": "Hello"}}),
        ({"tags": []}, "tags", ["Hel", "lo"], {"tags": ["Hel", "lo"]}),
        ({}, "items", [1, "two"], {"items": [1, "two"]}),
    ],
)
def test_append_starts_a_field_as_iii_does(iii, stored, path, values, expected):
    if stored is not None:
        iii.state.set("s", "k", stored)
    for value in values:
        payload = {
            "scope": "s",
            "key": "k",
            "ops": [{"type": "append", "path": path, "value": value}],
        }
        iii.trigger({"function_id": "state::update", "payload": payload})
    assert iii.state.get("s", "k") == expected


def test_a_payloads_own_receipt_stays_but_an_inherited_one_does_not(iii):
    def forward(payload):
        request = {"function_id": "show", "payload": payload, "action": ENQUEUE}
        return iii.trigger(request)["messageReceiptId"]

    iii.register_function("forward", forward)
    iii.register_function("show", lambda payload: payload["messageReceiptId"])
    own = iii.enqueue("forward", {"messageReceiptId": "its own"})
    plain = iii.enqueue("forward", {})
    drain(iii)
    assert iii.wait(iii.wait(own)) == "its own"
    assert iii.wait(iii.wait(plain)) == iii.wait(plain)


def test_a_cron_triggers_condition_gets_the_tick_and_can_skip_it(iii, db):
    asked, ran = [], []
    iii.register_function("f", lambda tick: ran.append(tick["job_id"]))
    iii.register_function("no", lambda tick: asked.append(tick) or False)
    iii.register_function("yes", lambda tick: True)
    for condition in "no", "yes":
        iii.register_trigger(configured(CRON, condition_function_id=condition))
    iii.run(burst=True)
    db.rows("update iii._schedules set since = now() - interval '2 years', check_at = now()")
    iii.run(burst=True)
    assert ran == ["f 0 0 0 1 1 * * if yes"]
    (tick,) = asked
    assert tick.keys() == {"trigger", "job_id", "scheduled_time", "actual_time"}
    assert tick["scheduled_time"].endswith("-01-01T00:00:00+00:00")

    iii.schedules.run_now("f 0 0 0 1 1 * * if no")
    drain(iii)
    assert (len(asked), len(ran)) == (2, 1)


def test_a_missing_condition_fails_the_job_and_runs_no_handler(iii):
    iii.register_function("f", lambda _: pytest.fail("it ran"))
    iii.register_trigger(configured(SUBSCRIBER, condition_function_id="typo"))
    iii.publish("t", 1)
    with pytest.raises(InvalidInput, match="condition 'typo' is not registered"):
        drain(iii)


def test_keys_that_work(iii, db):
    db.declare(q={})
    iii.register_function("f", str, description="Shows its payload", request_format={})
    unset = {"timeout_ms": None, "namespace": "default"}
    for action in {"type": "enqueue", "queue": "q"}, {"type": "void"}:
        iii.trigger({"function_id": "f", "action": action, "metadata": {"a": 1}} | unset)
    iii.register_trigger(configured(SUBSCRIBER, queue="q"))
    iii.publish("t", 1)
    jobs = db.rows("select queue, metadata from iii.job_status order by id")
    assert jobs == [("q", {"a": 1}), ("default", {"a": 1}), ("q", {"topic": "t"})]


def test_any_other_key_is_refused_by_name(iii, db):
    iii.register_function("f", str)
    call = {"function_id": "f", "payload": {}, "action": ENQUEUE}
    for key, method, request in [
        ("data", iii.trigger, call | {"data": {}}),
        ("timeout_ms", iii.trigger, call | {"timeout_ms": 5000}),
        ("namespace", iii.trigger, call | {"namespace": "staging"}),
        ("metadata", iii.trigger, {"function_id": "f", "metadata": {"a": 1}}),
        ("delay", iii.trigger, call | {"action": {"type": "enqueue", "queue": "q", "delay": 5}}),
        ("ttl", iii.trigger, call | {"action": TriggerAction.Enqueue({"queue": "q", "ttl": 5})}),
        ("metadata", iii.register_trigger, CRON | {"metadata": {"a": 1}}),
        ("timezone", iii.register_trigger, configured(CRON, timezone="Asia/Tokyo")),
        ("condition", iii.register_trigger, configured(CRON, condition="f")),
        (
            "queue_config",
            iii.register_trigger,
            configured(SUBSCRIBER, queue_config={"type": "fifo"}),
        ),
        ("queue", lambda options: iii.register_function("g", str, **options), {"queue": "q"}),
    ]:
        with pytest.raises(InvalidInput, match=f"the key '{key}'"):
            method(request)
    iii.run(burst=True)
    assert (
        db.count("iii.job_status") + db.count("iii.schedules") + db.count("iii.subscriptions") == 0
    )
