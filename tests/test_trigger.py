"""iii's own surface, and the state behind it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from iii_pgqueue import InvalidInput, TriggerAction, UnknownQueue, current_job


@pytest.fixture(params=["outside", "in a handler", "in a transaction", "async"])
def scenario(request, iii):
    """Runs `script(call)`, where `call(function_id, **payload)` is a trigger with no action."""

    def call(function_id, **payload):
        message = {"function_id": function_id, "payload": payload}
        if request.param == "async":
            return asyncio.run(iii.trigger_async(message))
        return iii.trigger(message)

    def run(script):
        def handler(_):
            if request.param == "in a transaction":
                current_job().connection.execute("select 1")
            script(call)

        if request.param in ("outside", "async"):
            return script(call)
        receipt = iii.register_function("script", handler).enqueue(None)
        iii.start()
        return iii.wait(receipt, 30)

    return run


def test_the_state_builtins(iii, scenario):
    def script(call):
        key = {"scope": "s", "key": "k"}
        assert call("state::get", **key) is None
        assert call("state::set", **key, value={"n": 1}) == {
            "old_value": None,
            "new_value": {"n": 1},
        }
        assert call("state::set", **key, value={"n": 2})["old_value"] == {"n": 1}
        assert call("state::set", scope="t", key="gone", value=0)["old_value"] is None
        assert call("state::delete", scope="t", key="gone") == 0
        assert call("state::delete", scope="t", key="gone") is None
        assert call("state::update", **key, ops=[{"type": "increment", "path": "n", "by": 5}]) == {
            "old_value": {"n": 2},
            "new_value": {"n": 7},
        }
        call("state::set", scope="s", key="a", value=None)
        assert call("state::list", scope="s") == [None, {"n": 7}]
        assert call("state::list_groups") == {"groups": ["s"]}

    scenario(script)
    assert iii.state.get("s", "k") == {"n": 7}


@pytest.mark.parametrize(
    ("before", "op", "after"),
    [
        (None, {"type": "set", "path": "a.b", "value": 1}, {"a.b": 1}),
        ({"a": 1}, {"type": "set", "path": "", "value": [2]}, [2]),
        ({"a": 1}, {"type": "set", "path": ["b", "c"], "value": 2}, {"a": 1, "b": {"c": 2}}),
        ({"a": 1}, {"type": "merge", "value": {"b": 2}}, {"a": 1, "b": 2}),
        (
            {"a": {"b": 1}},
            {"type": "merge", "path": "a", "value": {"c": 2}},
            {"a": {"b": 1, "c": 2}},
        ),
        ({}, {"type": "append", "path": "a", "value": 1}, {"a": [1]}),
        ([1], {"type": "append", "path": "", "value": [2]}, [1, [2]]),
        ({"a": "x"}, {"type": "append", "path": "a", "value": "y"}, {"a": "xy"}),
        ({"a": 2**70}, {"type": "increment", "path": "a", "by": 1}, {"a": 2**70 + 1}),
        (None, {"type": "decrement", "path": "", "by": 2}, -2),
        ({"a": 1, "b": 2}, {"type": "remove", "path": "a"}, {"b": 2}),
        ({"b": 2}, {"type": "remove", "path": ["a", "c"]}, {"b": 2}),
    ],
)
def test_update_operations(iii, before, op, after):
    if before is not None:
        iii.state.set("s", "k", before)
    assert iii.state.update("s", "k", [op]) == {"old_value": before, "new_value": after}
    assert iii.state.get("s", "k") == after


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ({"type": "increment", "path": "text", "by": 1}, "expected a number, not text"),
        ({"type": "increment", "path": "n"}, "increment needs `by`"),
        ({"type": "merge", "path": "n", "value": {}}, "can't merge an object into a number"),
        ({"type": "append", "path": "n", "value": 1}, "can't append"),
        ({"type": "set", "path": ["n", "deeper"], "value": 1}, "can't reach 'deeper'"),
        ({"type": "multiply", "path": "n"}, "unknown type"),
    ],
)
def test_a_failing_operation_raises_and_changes_nothing(iii, op, cause):
    iii.state.set("s", "k", {"n": 1, "text": "x"})
    with pytest.raises(InvalidInput, match=rf"ops\[1\]: {cause}"):
        iii.state.update("s", "k", [{"type": "increment", "path": "n", "by": 1}, op])
    assert iii.state.get("s", "k") == {"n": 1, "text": "x"}


def test_concurrent_updates_each_see_a_different_old_value(iii):
    def add(_):
        return iii.state.update("s", "k", [{"type": "increment", "path": "", "by": 1}])["new_value"]

    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(add, range(120))) == list(range(1, 121))


@pytest.mark.parametrize(
    "action", [TriggerAction.Enqueue(queue="q"), TriggerAction.Enqueue({"queue": "q"})]
)
def test_enqueue_returns_the_receipt_that_the_handler_gets(iii, db, action):
    db.declare(q={})
    iii.register_function("f", lambda payload: payload)
    payload = {"a": 1}
    answer = iii.trigger({"function_id": "f", "payload": payload, "action": action})
    iii.run(burst=True)
    assert iii.wait(answer["messageReceiptId"]) == {"a": 1} | answer
    assert iii.job(answer["messageReceiptId"]).queue == "q"


def test_void_is_one_attempt_on_default(iii, db):
    iii.register_function("f", lambda _: 1 / 0)
    void = TriggerAction.Void()
    assert iii.trigger({"function_id": "f", "payload": {}, "action": void}) is None
    write = {"scope": "s", "key": "k", "value": 1}
    assert iii.trigger({"function_id": "state::set", "payload": write, "action": void}) is None
    assert iii.state.get("s", "k") == 1
    iii.run(burst=True)
    assert db.rows("select queue, attempt, status from iii.job_status") == [("default", 1, "dead")]


def test_a_builtin_can_be_enqueued(iii):
    iii.enqueue("state::set", {"scope": "s", "key": "k", "value": 1})
    iii.run(burst=True)
    assert iii.state.get("s", "k") == 1


def test_no_action_calls_a_local_function_of_either_kind(iii):
    async def shout(text):
        return text.upper()

    iii.register_function("async", shout)
    iii.register_function("sync", str.upper)

    async def inside_a_loop(request):
        return iii.trigger(request), await iii.trigger_async(request)

    for function_id in ("sync", "async"):
        request = {"function_id": function_id, "payload": "a"}
        assert (iii.trigger(request), *asyncio.run(inside_a_loop(request))) == ("A",) * 3


def test_the_queue_builtins(iii, db):
    db.declare(q={"max_retries": 1})
    broken = [True]
    made = iii.function("f", queue="q")(lambda n: 1 / 0 if broken else n).enqueue_many(range(4))

    def call(name, **payload):
        return iii.trigger(
            {"function_id": f"iii::queue::{name}", "payload": {"queue": "q"} | payload}
        )

    iii.run(burst=True)
    assert call("status") == {"queue": "q", "pending": 0, "running": 0, "dlq_count": 4}
    for name, receipt in [("redrive_message", made[0]), ("discard_message", made[1])]:
        for count in (1, 0):
            answer = {"queue": "q", "message_id": receipt, "redriven": count}
            assert call(name, message_id=receipt) == answer
    assert call("redrive") == {"queue": "q", "redriven": 2}
    assert call("status") == {"queue": "q", "pending": 3, "running": 0, "dlq_count": 0}
    broken.clear()
    iii.run(burst=True)
    assert list(map(db.status, made)) == ["completed", "cancelled", "completed", "completed"]
    assert db.outcomes(made[0]) == ["failed", "completed"]


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        ({"function_id": "f", "action": TriggerAction.Enqueue("no")}, UnknownQueue, "not declared"),
        ({"function_id": "f"}, InvalidInput, "not registered in this process"),
        ({"function_id": "f", "action": "void"}, InvalidInput, "action must be"),
        ({"payload": {}}, InvalidInput, "function_id must be text"),
        (
            {"function_id": "state::set", "payload": {"scope": "s"}},
            InvalidInput,
            "scope, key, value",
        ),
        (
            {"function_id": "iii::queue::status", "payload": {"queue": "no"}},
            UnknownQueue,
            "declared",
        ),
    ],
)
def test_bad_triggers_are_refused(iii, message, error, cause):
    with pytest.raises(error, match=cause):
        iii.trigger(message)


def test_only_cron_triggers_exist(iii):
    with pytest.raises(InvalidInput, match="only `cron`"):
        iii.register_trigger({"type": "http", "function_id": "f", "config": {}})
