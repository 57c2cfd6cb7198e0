"""What our commands cost in memory, CPU and start-up time. `case.work` names the check."""

import contextlib
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import psutil

import product
from case import expect
from iii_pgqueue import register_worker

IDLE_SECONDS = 8
ENQUEUE = [*product.III_PG, "enqueue", "bench", "noop::sync"]


def total(process, read):
    """The sum over a process and its children, any of which may be exiting."""
    amount = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                amount += read(member)
    return amount


def megabytes(process):
    # Resident sizes count shared pages once for each process, so this errs against us.
    return total(process, lambda member: member.memory_info().rss) / 1e6


def cpu_seconds(process):
    return total(process, lambda member: sum(member.cpu_times()[:2]))


def memory_samples(command, interval, **options):
    process, samples = subprocess.Popen(command, **options), []
    while process.poll() is None:
        samples.append(megabytes(process))
        time.sleep(interval)
    expect("exit status", process.returncode, 0)
    return samples


def idle(case, url):
    iii = register_worker(url)
    with product.workers(product.WORKER) as (worker,):
        iii.wait(iii.enqueue("noop::sync", case.payload(0), queue="bench"), timeout=30)
        time.sleep(1)
        before = cpu_seconds(worker)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(worker) - before) / IDLE_SECONDS
        expect("exit status of a running worker", worker.poll(), None)
        return f"{share:.2%} of a core, {megabytes(worker):.0f} MB"


def memory(case, url):
    payloads = map(case.payload, range(case.jobs))
    register_worker(url).enqueue_many("noop::sync", payloads, queue="bench")
    samples = memory_samples([*product.WORKER, "--burst"], 0.2)
    expect("completed", product.count(url, "iii.job_status where status = 'completed'"), case.jobs)
    marks = ", ".join(f"{samples[len(samples) * n // 10]:.0f}" for n in (2, 5, 9))
    return f"{marks} MB at 20%, 50% and 90% of {case.jobs:,} jobs; peak {max(samples):.0f} MB"


def startup(case, url):
    seconds = []
    for n in range(5):
        start = time.perf_counter()
        product.run(*ENQUEUE, json.dumps(case.payload(n)))
        seconds.append(time.perf_counter() - start)
    expect("jobs", product.count(url, "iii.job_status"), len(seconds))
    return f"{statistics.median(seconds):.2f} s"


def file(case, url):
    path = Path(os.environ["BENCH_SCRATCH"], "jobs.jsonl")
    with path.open("w") as lines:
        lines.writelines(json.dumps(case.payload(n)) + "\n" for n in range(case.jobs))
    start = time.perf_counter()
    samples = memory_samples([*ENQUEUE, "--file", path], 0.05, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    expect("jobs", product.count(url, "iii.job_status"), case.jobs)
    return f"{case.jobs:,} lines in {seconds:.1f} s, peak {max(samples):.0f} MB"


def lateness(case, url):
    iii = register_worker(url)
    with product.workers([*product.III_PG, "worker", "punctual", "--log-level", "error"]):
        for n in range(case.jobs):
            iii.enqueue("retry", None, queue="bench")
            iii.wait(iii.enqueue("delayed", None, queue="bench", delay=0.3 + n / 37), timeout=30)
    late = """
        select 1000 * extract(epoch from max(
            started_at - coalesce((metadata ->> 'tick')::timestamptz, run_at)))
        from iii.job_status where function_id = %s and status = 'completed'"""
    kinds = ("delayed", "retry", "tick")
    return ", ".join(f"{kind} {product.query(url, late, [kind])[0]:.0f} ms" for kind in kinds)


def measure(case, url):
    product.configure({"bench": {"concurrency": case.concurrency}})
    product.run(*product.III_PG, "migrate")
    checks = {"idle": idle, "memory": memory, "startup": startup, "file": file, "late": lateness}
    return checks[case.work](case, url)
