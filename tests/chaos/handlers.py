"""The application that the chaos run's workers load.

Every run of a handler leaves a state key of its own, so a second commit can't hide behind the
first. A payload is `{"n": its number in the plan, "g": its group, ...what else it is to do}`.
"""

import asyncio
import os
import time
import uuid

from chaos import trees
from iii_pgqueue import Reject, Snooze, current_job, register_worker

iii = register_worker()
INCREMENT = [{"type": "increment", "path": "n", "by": 1}]
INSERT = "insert into effects values (%s)"
STEP_INSERT = "insert into step_effects values (%s)"
# Whatever kills the process, what it has appended here stays.
RUNS = os.open(f"{os.environ['CHAOS_RUNS']}/{uuid.uuid4()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


@iii.around_job
def count_run(job):
    os.write(RUNS, f"{job.id}\n".encode())
    yield


def step(job, kind):
    """Its effects commit with its record, so they come before any of the job's own."""
    iii.enqueue("step_follow_up", None)
    if kind == "insert":
        job.connection.execute(STEP_INSERT, [job.id])


def leave_trace():
    iii.state.set("ran", uuid.uuid4(), True)


@iii.function("work")
def work(order):
    job = current_job()
    if "step" in order:
        job.once("step", lambda: step(job, order["step"]))
    leave_trace()
    previous = iii.state.get("last", order["g"]) if "g" in order else None
    time.sleep(order.get("sleep", 0))
    if "g" in order:
        iii.state.set("last", order["g"], order["n"])
    if "follow" in order:
        iii.enqueue("follow_up", None)
    if "insert" in order:
        job.connection.execute(INSERT, [job.id])
    if "count" in order:
        iii.state.update("count", order["count"], INCREMENT)
    if "mirror" in order:
        iii.enqueue("mirror", order["count"], dedupe_key=order["count"])
    misbehave(job, order)
    return previous


@iii.function("work_async")
async def work_async(order):
    job = current_job()
    if "step" in order:
        await job.once_async("step", lambda: step(job, order["step"]))
    leave_trace()
    previous = await iii.state.get_async("last", order["g"]) if "g" in order else None
    await asyncio.sleep(order.get("sleep", 0))
    if "g" in order:
        await iii.state.set_async("last", order["g"], order["n"])
    if "follow" in order:
        await iii.enqueue_async("follow_up", None)
    if "insert" in order:
        await (await job.connection_async()).execute(INSERT, [job.id])
    if "count" in order:
        await iii.state.update_async("count", order["count"], INCREMENT)
    if "mirror" in order:
        await iii.enqueue_async("mirror", order["count"], dedupe_key=order["count"])
    if "then" in order:
        await asyncio.to_thread(misbehave, job, order)
    return previous


def misbehave(job, order):
    """After the effects, so that there is something to undo."""
    match order.get("then"):
        case "snooze" if job.last_progress is None:
            job.progress("snoozed")
            raise Snooze(0.05)
        case "fail":
            token = job.once("token", lambda: uuid.uuid4().hex)
            if job.attempt == 1:
                raise ValueError(f"planned {token}")
            iii.state.set("token", job.id, token)
        case "reject":
            raise Reject("planned")
        case "hold" if job.attempt == 1:
            raise Reject("planned, until it is redriven")


@iii.function("mirror")
def mirror(key):
    """Deduplicated, and yet it must see the last update."""
    leave_trace()
    iii.state.set("mirror", key, iii.state.get("count", key, lock=True))


for name in ("follow_up", "step_follow_up", "obituary", "tick", "webhook"):
    iii.function(name)(lambda _: leave_trace())

trees.register(iii, leave_trace)
iii.schedule("every second", "* * * * * *", "tick")
