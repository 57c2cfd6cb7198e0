"""Our side of each comparison."""

import contextlib
import importlib
import statistics
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import psycopg
import uvloop

import clock
import product
from case import CALLS_IN_A_ROW, LATENCY_GAP_SECONDS, RESULTS_TABLE, STEPS, expect
from iii_pgqueue import register_worker
from product import III_PG, count, query

QUEUE = "bench"
DRAINS = {"noop", "write", "read_write", "follow_up", "upsert", "steps", "orm", "flask_orm"}
DRAINS |= {"typed", "increment"}
WORKERS = {
    "orm": product.DJANGO_WORKER,
    "flask_orm": product.FLASK_WORKER,
    "typed": product.FEATURE_WORKER,
    "increment": product.FEATURE_WORKER,
}
MISORDERED = """(
    select started_at < lag(finished_at) over (
        partition by group_key order by (payload->>'n')::int
    ) as early
    from iii.job_status
) as jobs where early"""
MOST_AT_ONCE_IN_A_GROUP = """
    select max(running) from (
        select sum(change) over (partition by job.group_key order by at, change) as running
        from iii.attempts as attempt
        join iii.job_status as job on job.id = attempt.job_id,
        lateral (values (attempt.started_at, 1), (attempt.finished_at, -1)) as event (at, change)
    ) as moments"""


def function_id(case):
    work = "noop" if case.work in ("enqueue", "bulk") else case.work
    return f"{work}::{case.style}"


def configure(case):
    settings = {"concurrency": case.concurrency}
    if case.group_concurrency:
        settings |= {"message_group_field": "group", "group_concurrency": case.group_concurrency}
    elif case.groups:
        settings |= {"type": "fifo", "message_group_field": "group"}
    product.configure({QUEUE: settings, "later": {"concurrency": case.concurrency}})


def prepare(case, url):
    """Install the schema and load the jobs that wait before the clock starts."""
    configure(case)
    if case.work == "orm":
        product.run(*product.MANAGE, "migrate", "--run-syncdb")
    else:
        product.run(*III_PG, "migrate")
    if case.work not in DRAINS:
        return
    if case.work == "upsert":
        query(url, RESULTS_TABLE)
    if case.work == "flask_orm":
        importlib.import_module("flask_shop").create_tables()
    iii = register_worker(url)

    def load(numbers, queue=QUEUE, **options):
        payloads = map(case.payload, numbers)
        if case.work == "typed":
            task = importlib.import_module("feature_app").handlers["typed::sync"]
            now = datetime.now(UTC)
            return iii.enqueue_all(
                task.bind(p["n"], p["to"], Decimal("9.99"), now) for p in payloads
            )
        return iii.enqueue_many(function_id(case), payloads, queue=queue, **options)

    # These go in first, so that a claim which walks the table in order meets them.
    if case.scheduled:
        load(range(case.scheduled), delay=timedelta(days=7))
    if case.paused:
        product.run(*III_PG, "queue", "pause", "later")
        load(range(case.paused), queue="later")
    for priority in range(case.priorities):
        receipts = load(range(priority, case.jobs, case.priorities), priority=priority)
    if case.backlog:
        # Watching one job is far cheaper than counting millions while the clock runs.
        query(url, "create table last_timed_job (id uuid)")
        query(url, "insert into last_timed_job values (%s)", [receipts[-1]])
        for low in range(case.jobs, case.backlog, 250_000):
            load(range(low, min(low + 250_000, case.backlog)))
    query(url, "analyze")


def measure(case, url):
    prepare(case, url)
    return measure_prepared(case, url)


def measure_prepared(case, url):
    configure(case)
    others = {"enqueue": enqueue, "bulk": bulk, "latency": latency, "nap": many_workers}
    others |= {"gather": gather, "signal": signal, "calls": calls}
    return (drain if case.work in DRAINS else others[case.work])(case, url)


@contextlib.contextmanager
def old_snapshot(url):
    with psycopg.connect(url) as conn:
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        conn.execute("select count(*) from iii.queues")
        yield


def drain(case, url):
    if case.backlog:
        (last,) = query(url, "select id from last_timed_job")
        done = f"finished_at is not null from iii.job_status where id = '{last}'"
        with product.workers([*product.WORKER, "-q", QUEUE]) as processes:
            product.wait_until(url, done, processes)
        return product.drain_rate(url, case.jobs)

    worker = WORKERS.get(case.work, product.WORKER)
    queues = ["-q", QUEUE, "-q", "later"] if case.paused else ["-q", QUEUE]
    with old_snapshot(url) if case.old_snapshot else contextlib.nullcontext():
        product.run(*worker, *queues, "--burst")
    verify(case, url)
    return product.drain_rate(url, case.jobs)


def verify(case, url):
    expect("completed jobs", count(url, "iii.job_status where status = 'completed'"), case.jobs)
    written = """iii.state where scope = 'results' and value = '{"ok": true}'"""
    effects = {
        "write": written,
        "read_write": written,
        "follow_up": "iii.job_status where queue = 'later' and parent_id is not null",
        "orm": "shop_order",
        "flask_orm": "orders",
        "upsert": """results where v = '{"ok": true}'""",
        "steps": f"iii.job_status where result = '{STEPS}'",
    }
    if case.work in effects:
        expect("effects", count(url, effects[case.work]), case.jobs)
    if case.work == "increment":
        expect("the count", register_worker(url).state.get("results", "count"), case.jobs)
    if case.group_concurrency:
        (most,) = query(url, MOST_AT_ONCE_IN_A_GROUP)
        expect("jobs over a group's limit", max(0, most - case.group_concurrency), 0)
    elif case.groups:
        expect("jobs out of order", count(url, MISORDERED), 0)


def enqueue(case, url):
    # A client each, as the peer has a connection each.
    clients = [register_worker(url) for _ in range(case.producers)]
    methods = [iii.enqueue_async if case.style == "async" else iii.enqueue for iii in clients]
    senders = [partial(call, function_id(case), queue=QUEUE) for call in methods]
    if case.style == "async":
        rate = uvloop.run(clock.enqueue_rate_async(case, senders))
    else:
        rate = clock.enqueue_rate(case, senders)
    expect("jobs", count(url, "iii.job_status"), case.jobs + case.producers)
    return rate


def bulk(case, url):
    send = partial(register_worker(url).enqueue_many, function_id(case), queue=QUEUE)
    batches = list(case.batches())
    send([case.payload(0)])
    start = time.perf_counter()
    for batch in batches:
        send(batch)
    seconds = time.perf_counter() - start
    expect("jobs", count(url, "iii.job_status"), case.jobs + 1)
    return case.jobs / seconds


def latency(case, url):
    iii = register_worker(url)
    send = partial(iii.enqueue, function_id(case), queue=QUEUE)
    with product.workers([*product.WORKER, "-q", QUEUE]):
        iii.wait(send(case.payload(0)), timeout=30)
        time.sleep(0.5)
        receipts = []
        for n in range(case.jobs):
            receipts.append(send(case.payload(n)))
            time.sleep(LATENCY_GAP_SECONDS)
        return 1000 * statistics.median(iii.wait(receipt, timeout=30) for receipt in receipts)


def many_workers(case, url):
    iii = register_worker(url)
    with product.workers([*product.WORKER, "-q", QUEUE], case.workers) as processes:
        product.wait_until(url, f"count(*) >= {case.workers} from iii.workers", processes)
        time.sleep(5)  # A worker may be listed before its child has finished importing.
        iii.enqueue_many(function_id(case), map(case.payload, range(case.jobs)), queue=QUEUE)
        product.wait_until(url, f"count(finished_at) >= {case.jobs} from iii.attempts", processes)
    verify(case, url)
    return product.drain_rate(url, case.jobs)


@contextlib.contextmanager
def idle_worker(url):
    """Yield a client, once a worker with the workflows has run its first job."""
    iii = register_worker(url)
    with product.workers([*product.FEATURE_WORKER, "-q", QUEUE]) as processes:
        iii.enqueue("echo::sync", 0, queue=QUEUE)
        product.wait_until(url, "count(finished_at) > 0 from iii.attempts", processes)
        yield iii, processes


def gather(case, url):
    """Children a second, from the parent's enqueue until its caller has the result."""
    with idle_worker(url) as (iii, _):
        start = time.perf_counter()
        receipt = iii.enqueue(function_id(case), {"children": case.jobs}, queue=QUEUE)
        answer = receipt.result(timeout=600)
        seconds = time.perf_counter() - start
    expect("results in order", answer, True)
    expect("children", iii.job(receipt).awaited.completed, case.jobs)
    return case.jobs / seconds


def signal(case, url):
    with idle_worker(url) as (iii, processes):
        receipts = iii.enqueue_many(function_id(case), [{}] * case.jobs, queue=QUEUE)
        waiting = f"count(*) = {case.jobs} from iii.job_status where status = 'suspended'"
        product.wait_until(url, waiting, processes)
        for receipt in receipts:
            iii.signal(receipt, "go", {"at": time.time()})
            time.sleep(LATENCY_GAP_SECONDS)
        return 1000 * statistics.median(receipt.result(timeout=30) for receipt in receipts)


def calls(case, url):
    """Milliseconds from a parent's enqueue until it has its last child's result."""
    with idle_worker(url) as (iii, _):
        answers = [
            iii.enqueue(function_id(case), case.payload(n), queue=QUEUE).result(timeout=60)
            for n in range(case.jobs)
        ]
    children = count(url, "iii.job_status where parent_id is not null and status = 'completed'")
    expect("children", children, case.jobs * CALLS_IN_A_ROW)
    return 1000 * statistics.median(answers)
