"""Celery on Redis, with no result backend. `tuning` is its pool."""

import multiprocessing
import os
import time

from celery import Celery

from peers.driver import TIME_LIMIT_SECONDS


def measure(case, url):
    del os.environ["DJANGO_SETTINGS_MODULE"]  # Or Celery adds its Django hooks to every task.
    # Shared memory, because the prefork pool runs handlers in other processes.
    fork = multiprocessing.get_context("fork")
    handled, span, finished = fork.Value("q"), fork.RawArray("d", 2), fork.Event()
    app = Celery(broker=url)
    # Unlimited prefetch, so that the pool never waits for a refill.
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=0)

    @app.task(name="bench")
    def task(payload):
        with handled.get_lock():
            handled.value += 1
            if handled.value == 1:
                span[0] = time.monotonic()
            if handled.value == case.jobs:
                span[1] = time.monotonic()
                finished.set()

    for n in range(case.jobs):
        task.delay(case.payload(n))
    arguments = ["worker", f"--pool={case.tuning}", f"--concurrency={case.concurrency}"]
    arguments += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    fork.Process(target=app.worker_main, args=[arguments]).start()
    if not finished.wait(TIME_LIMIT_SECONDS):
        raise TimeoutError(f"Celery ran {handled.value} of {case.jobs} jobs")
    return case.jobs / (span[1] - span[0])
