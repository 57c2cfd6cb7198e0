"""Our side of each comparison."""

import contextlib
import statistics
import time
from datetime import timedelta
from functools import partial

import psycopg
import uvloop

import clock
import product
from case import LATENCY_GAP_SECONDS, expect
from iii_pgqueue import register_worker
from product import III_PG, count, query

QUEUE = "bench"
DRAINS = {"noop", "write", "read_write", "follow_up", "orm"}
MISORDERED = """(
    select started_at < lag(finished_at) over (
        partition by group_key order by (payload->>'n')::int
    ) as early
    from iii.job_status
) as jobs where early"""


def function_id(case):
    work = "noop" if case.work in ("enqueue", "bulk") else case.work
    return f"{work}::{case.style}"


def configure(case):
    settings = {"concurrency": case.concurrency}
    if case.groups:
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
    iii = register_worker(url)

    def load(numbers, queue=QUEUE, **options):
        payloads = map(case.payload, numbers)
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

    worker = product.DJANGO_WORKER if case.work == "orm" else product.WORKER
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
    }
    if case.work in effects:
        expect("effects", count(url, effects[case.work]), case.jobs)
    if case.groups:
        expect("jobs out of order", count(url, MISORDERED), 0)


def enqueue(case, url):
    # A client each, as the peer has a connection each.
    clients = [register_worker(url) for _ in range(case.producers)]
    calls = [iii.enqueue_async if case.style == "async" else iii.enqueue for iii in clients]
    senders = [partial(call, function_id(case), queue=QUEUE) for call in calls]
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
