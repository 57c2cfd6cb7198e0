"""DBOS, polling far more often than its default of once a second."""

import logging
import statistics
import threading
import time

from dbos import DBOS

from case import CALLS_IN_A_ROW, LATENCY_GAP_SECONDS, STEPS, expect
from peers.driver import TIME_LIMIT_SECONDS
from product import count, query

POLL_SECONDS = 0.01


def result_of(handle):
    return handle.get_result(polling_interval_sec=POLL_SECONDS)


@DBOS.step()
def one():
    return 1


@DBOS.workflow()
def echo(value):
    return value


def launch(case, url, **options):
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    queue = DBOS.register_queue(
        "bench", worker_concurrency=case.concurrency, polling_interval_sec=POLL_SECONDS, **options
    )
    result_of(queue.enqueue(echo, 0))
    return queue


def steps(case, url):
    starts, returns, finished = [], [], threading.Event()

    @DBOS.workflow()
    def flow(payload):
        starts.append(time.perf_counter())
        for _ in range(STEPS):
            one()
        returns.append(time.perf_counter())
        if len(returns) == case.jobs:
            finished.set()

    # The first job uses up this limit, which holds the rest back until all are enqueued.
    queue = launch(case, url, limiter={"limit": 1, "period": 3600})
    for n in range(case.jobs):
        queue.enqueue(flow, case.payload(n))
    query(url, "analyze")
    expect("jobs that started early", len(starts), 0)
    queue.set_limiter(None)
    expect("finished in time", finished.wait(TIME_LIMIT_SECONDS), True)
    expect("steps", count(url, "dbos.operation_outputs"), STEPS * case.jobs)
    return case.jobs / (max(returns) - min(starts))


def gather(case, url):
    @DBOS.workflow()
    def parent():
        handles = [queue.enqueue(echo, n) for n in range(case.jobs)]
        return list(map(result_of, handles)) == list(range(case.jobs))

    queue = launch(case, url)
    start = time.perf_counter()
    expect("results in order", result_of(DBOS.start_workflow(parent)), True)
    return case.jobs / (time.perf_counter() - start)


def signal(case, url):
    @DBOS.workflow()
    def waiter():
        sent = DBOS.recv("go", timeout_seconds=TIME_LIMIT_SECONDS)["at"]
        return time.time() - sent

    launch(case, url)
    handles = [DBOS.start_workflow(waiter) for _ in range(case.jobs)]
    time.sleep(1)  # Long enough for all to be waiting.
    for handle in handles:
        DBOS.send(handle.workflow_id, {"at": time.time()}, "go")
        time.sleep(LATENCY_GAP_SECONDS)
    return 1000 * statistics.median(map(result_of, handles))


def calls(case, url):
    """With `inline_calls`, each child runs in its parent's thread, under no queue's limits."""

    @DBOS.workflow()
    def parent(at):
        for n in range(CALLS_IN_A_ROW):
            answer = echo(n) if case.work == "inline_calls" else result_of(queue.enqueue(echo, n))
            expect("the child's result", answer, n)
        return time.time() - at

    queue = launch(case, url)
    seconds = [result_of(DBOS.start_workflow(parent, time.time())) for _ in range(case.jobs)]
    return 1000 * statistics.median(seconds)


def measure(case, url):
    logging.disable(logging.WARNING)
    works = {"steps": steps, "gather": gather, "signal": signal}
    return (works | {"calls": calls, "inline_calls": calls})[case.work](case, url)
