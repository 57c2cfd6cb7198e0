"""Each feature through one way in, which `case.work` names: as a call, and inside a handler."""

import contextlib
import json
import os
import subprocess
import time
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import uvloop
from psycopg.types.json import Jsonb

import product
from case import expect
from features import FAN_OUT, QUEUE, SUBSCRIBERS, TOPIC, UNSERVED
from iii_pgqueue import register_worker
from interfaces import payload_of
from product import count, query

CALL_SECONDS = 0.15
GROUPED = "grouped"
GROUPS = 20
LONGEST_ARGUMENT = 128 * 1024  # Linux's limit
YEARLY = "0 0 1 1 *"
WORKERS = {"django": product.DJANGO_WORKER, "flask": product.FLASK_WORKER}
# What each handler's job becomes, itself included. Fewer are sent of those that do more.
JOBS_EACH = {"publish": 1 + SUBSCRIBERS, "call": 2, "fan_out": 1 + FAN_OUT}


def typed_arguments(payload):
    return {"n": 1, "to": payload["text"], "amount": Decimal("9.99"), "at": datetime.now(UTC)}


def stored_arguments(payload):
    return json.loads(json.dumps(typed_arguments(payload), default=str))


def client_calls(iii, handlers, payload, target, twin=""):
    """Each takes the call's number. With `twin` as "_async", each returns an awaitable."""
    task, echo = handlers["typed::sync"].using(queue=UNSERVED), handlers["echo::sync"]

    def method(owner, name):
        return getattr(owner, name + twin)

    return {
        "typed": lambda n: method(task, "enqueue")(**typed_arguments(payload)),
        "group": lambda n: method(iii, "enqueue")("echo::sync", payload, queue=UNSERVED, group=n),
        "publish": lambda n: method(iii, "publish")(TOPIC, payload),
        "signal": lambda n: method(iii, "signal")(target, "go", payload),
        "increment": lambda n: method(iii.state, "increment")("calls", "count"),
        "schedule": lambda n: method(iii.schedules, "put")(f"s{n}", YEARLY, echo.bind(payload)),
    }


def python_calls(url, payload, target, twin=""):
    from feature_app import handlers, iii

    return client_calls(iii, handlers, payload, target, twin)


def async_calls(url, payload, target):
    return python_calls(url, payload, target, "_async")


def django_calls(url, payload, target):
    import django

    django.setup()
    from shop.jobs import handlers, iii

    return client_calls(iii, handlers, payload, target)


def flask_calls(url, payload, target):
    from flask_app import app, handlers, iii

    app.app_context().push()
    return client_calls(iii, handlers, payload, target)


def sql_calls(url, payload, target):
    execute = psycopg.connect(url, autocommit=True).execute
    enqueue = f"select iii.enqueue('{UNSERVED}', %s, %s)"
    arguments = stored_arguments(payload)
    return {
        "typed": lambda n: execute(enqueue, ["typed::sync", Jsonb(arguments)]),
        "group": lambda n: execute(enqueue, ["echo::sync", Jsonb(payload | {"group": n})]),
        "publish": lambda n: execute("select iii.publish(%s, %s)", [TOPIC, Jsonb(payload)]),
        "signal": lambda n: execute("select iii.signal(%s, 'go', %s)", [target, Jsonb(payload)]),
    }


def cli_calls(url, payload, target):
    def run(*arguments, **options):
        product.run(*product.III_PG, *arguments, stdout=subprocess.DEVNULL, **options)

    def pipe(value, *arguments):
        run(*arguments, "-", input=json.dumps(value).encode())

    calls = {
        "typed": lambda n: pipe(stored_arguments(payload), "enqueue", UNSERVED, "typed::sync"),
        "group": lambda n: pipe(payload | {"group": n}, "enqueue", UNSERVED, "echo::sync"),
        "publish": lambda n: pipe(payload, "publish", TOPIC),
    }
    text = json.dumps(payload)
    if len(text) < LONGEST_ARGUMENT:  # These two commands don't read standard input.
        calls["signal"] = lambda n: run("jobs", "signal", target, "go", text)
        calls["schedule"] = lambda n: run(
            "schedules", "put", f"s{n}", YEARLY, QUEUE, "echo::sync", text
        )
    return calls


CALLS = {
    "python": python_calls,
    "async": async_calls,
    "cli": cli_calls,
    "sql": sql_calls,
    "django": django_calls,
    "flask": flask_calls,
}


async def repeat(call, awaited):
    """How many calls were made, and the rate of all but the first, which connects."""
    made, start = 0, None
    while made < 2 or time.perf_counter() - start < CALL_SECONDS:
        answer = call(made)
        if awaited:
            await answer
        made += 1
        start = start or time.perf_counter()
    return made, (made - 1) / (time.perf_counter() - start)


def without_loop(coroutine):
    """Run one that never awaits. Django refuses its connection to a thread with a running loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value


def time_calls(case, url, payload):
    iii = register_worker(url)
    target = str(iii.enqueue("signal::sync", {}, queue=UNSERVED))
    awaited = case.work == "async"
    run = uvloop.new_event_loop().run_until_complete if awaited else without_loop
    made, rates = {}, {}
    for name, call in CALLS[case.work](url, payload, target).items():
        made[name], rates[name] = run(repeat(call, awaited))
    jobs = 1 + made["typed"] + made["group"] + SUBSCRIBERS * made["publish"]
    expect("jobs", count(url, "iii.job_status"), jobs)
    expect("the count", iii.state.get("calls", "count"), made.get("increment"))
    expect("schedules", count(url, "iii.schedules"), made.get("schedule", 0))
    return rates


@contextlib.contextmanager
def timed(url, rates, name, function, jobs, processes):
    """Time from the commit of what the block sends until that function's jobs have ended."""
    with psycopg.connect(url) as conn:
        yield conn
        (start,) = conn.execute("select clock_timestamp()").fetchone()
    mine = f"iii.job_status where function_id = '{function}' and parent_id is null"
    mine += f" and queue = '{GROUPED if name == 'group' else QUEUE}'"
    product.wait_until(url, f"count(finished_at) = {jobs} from {mine}", processes, seconds=0.1)
    expect(f"completed jobs of {function}", count(url, f"{mine} and status = 'completed'"), jobs)
    (end,) = query(url, f"select max(finished_at) from {mine}")
    rates[name] = jobs / (end - start).total_seconds()


def time_handlers(case, url, payload):
    iii, rates = register_worker(url), {}
    style = "async" if case.work == "async" else "sync"
    worker = [*WORKERS.get(case.work, product.FEATURE_WORKER), "-q", QUEUE, "-q", GROUPED]
    with product.workers(worker) as processes:
        iii.enqueue(f"echo::{style}", 0, queue=QUEUE)
        product.wait_until(url, "count(finished_at) > 0 from iii.attempts", processes)
        for name in ("typed", "group", "publish", "increment", "steps", "call", "fan_out"):
            jobs = max(2, case.jobs // JOBS_EACH.get(name, 1))
            function, queue, payloads = f"{name}::{style}", QUEUE, [payload] * jobs
            if name == "typed":
                payloads = [stored_arguments(payload)] * jobs
            if name == "group":
                function, queue = f"typed::{style}", GROUPED
                payloads = [stored_arguments(payload) | {"n": n % GROUPS} for n in range(jobs)]
            with timed(url, rates, name, function, jobs, processes) as conn:
                iii.enqueue_many(function, payloads, queue=queue, connection=conn)

        function = f"signal::{style}"
        receipts = iii.enqueue_many(function, [{}] * max(2, case.jobs // 2), queue=QUEUE)
        waiting = f"count(*) = {len(receipts)} from iii.job_status where status = 'suspended'"
        product.wait_until(url, waiting, processes, seconds=0.1)
        with timed(url, rates, "signal", function, len(receipts), processes) as conn:
            for receipt in receipts:
                iii.signal(receipt, "go", payload | {"at": 0}, connection=conn)
    expect("the count", iii.state.get("results", "count"), max(2, case.jobs))
    return rates


def configure(case):
    os.environ["BENCH_FEATURES"] = "1"
    slots = {"concurrency": case.concurrency}
    product.configure(
        {
            QUEUE: slots,
            GROUPED: slots | {"message_group_field": "n", "group_concurrency": 2},
            UNSERVED: {"message_group_field": "group"},
        }
    )


def prepare(case, url):
    configure(case)
    product.run(*product.III_PG, "migrate")
    product.run(*product.III_PG, "topics", "sync", "feature_app")


def measure(case, url):
    configure(case)
    payload = payload_of(case)
    rates = {"calls": time_calls(case, url, payload)}
    if case.work not in ("cli", "sql"):  # Their jobs drain as Python's do.
        rates["handlers"] = time_handlers(case, url, payload)
    return rates
