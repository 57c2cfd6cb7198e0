"""Our handlers, as `iii-pg worker jobs` loads them. An id is `WORK::STYLE`.

They use only what release 0.1 has, so that `--release` can run them. See also `features.py`.
"""

import json
import time

from case import NAP_SECONDS, STEPS
from iii_pgqueue import current_job, register_worker

UPSERT = "insert into results values (%s, %s) on conflict (k) do update set v = excluded.v"

iii = register_worker()


def key_of(payload):
    return {"scope": "results", "key": str(payload["n"])}


@iii.function("noop::sync")
def noop(payload):
    pass


@iii.function("noop::async")
async def noop_async(payload):
    pass


@iii.function("write::sync")
def write(payload):
    iii.state.set("results", str(payload["n"]), {"ok": True})


@iii.function("write::async")
async def write_async(payload):
    await iii.state.set_async("results", str(payload["n"]), {"ok": True})


@iii.function("read_write::sync")
def read_write(payload):
    key = key_of(payload)
    old = iii.trigger({"function_id": "state::get", "payload": key})
    iii.trigger({"function_id": "state::set", "payload": key | {"value": {"ok": old is None}}})


@iii.function("read_write::async")
async def read_write_async(payload):
    key = key_of(payload)
    old = await iii.trigger_async({"function_id": "state::get", "payload": key})
    value = {"ok": old is None}
    await iii.trigger_async({"function_id": "state::set", "payload": key | {"value": value}})


@iii.function("follow_up::sync")
def follow_up(payload):
    iii.enqueue("noop::sync", payload, queue="later")


@iii.function("follow_up::async")
async def follow_up_async(payload):
    await iii.enqueue_async("noop::async", payload, queue="later")


@iii.function("latency::sync")
def latency(payload):
    return time.time() - payload["at"]


@iii.function("latency::async")
async def latency_async(payload):
    return time.time() - payload["at"]


@iii.function("nap::sync")
def nap(payload):
    time.sleep(NAP_SECONDS)


@iii.function("upsert::sync")
def upsert(payload):
    current_job().connection.execute(UPSERT, [str(payload["n"]), json.dumps({"ok": True})])


@iii.function("upsert::async")
async def upsert_async(payload):
    connection = await current_job().connection_async()
    await connection.execute(UPSERT, [str(payload["n"]), json.dumps({"ok": True})])


@iii.function("steps::sync")
def steps(payload):
    return sum(current_job().once(f"step {n}", lambda: 1) for n in range(STEPS))


@iii.function("steps::async")
async def steps_async(payload):
    async def one():
        return 1

    return sum([await current_job().once_async(f"step {n}", one) for n in range(STEPS)])
