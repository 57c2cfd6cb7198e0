"""Times the operator's commands and the dashboard's pages on a large database.

python bench/operations.py [--finished 5000000] [--waiting 1000000] [--dead 50000]

It starts a private server with PostgreSQL's default settings, and needs about 3 GB in /tmp.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import psycopg

from iii_pgqueue import register_worker
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster

III_PG = [sys.executable, "-m", "iii_pgqueue"]
QUEUES = {name: {} for name in ("q0", "q1", "q2", "q3", "quiet")} | {"drain": {"concurrency": 100}}
QUEUES["q1"] = {"message_group_field": "tenant"}
HANDLERS = """
from iii_pgqueue import register_worker
iii = register_worker()

@iii.function("noop")
async def noop(payload): ...
"""
# `count` jobs, evenly spread from `start` seconds ago over `span` seconds.
JOBS = """
    (select overlay(iii._first_id(t)::text placing lpad(to_hex(n), 12, '0') from 25)::uuid as id,
            n, t, 'q' || n %% 4 as queue, 'function::' || n %% 12 as function_id,
            jsonb_build_object('order', n, 'email', 'customer@example.com') as payload
     from generate_series(1, %(count)s) n, lateral (select now() - make_interval(
         secs => %(start)s - n::float8 * %(span)s / %(count)s)) s (t)) jobs"""
FINISHED = f"""
    insert into iii._finished (id, run_at, enqueued_at, started_at, finished_at, priority, attempt,
                               queue, function_id, status, worker, payload)
    select id, due, due, t - ran, t, 0, 1, queue, function_id, 'completed', 'w:1', payload
    -- Times that vary widely make the charts' histograms as large as real ones.
    from {JOBS}, lateral (select 1.01 ^ (n %% 701) * interval '1 ms') r (ran),
         lateral (select t - ran - 1.01 ^ (n %% 997) * interval '1 ms') d (due)"""
WAITING = f"""
    insert into iii._jobs (id, run_at, enqueued_at, stage, priority, queue, function_id, payload,
                           group_key)
    select id, t, t, case when tenant is null then 'ready' else 'parked' end::iii._stage, 0, queue,
           function_id, payload, tenant
    from {JOBS}, lateral (select case when queue = 'q1' then 'tenant ' || n %% 999 end) g(tenant)"""
DEAD = f"""
    insert into iii.dead_letters (id, queue, function_id, payload, attempt, last_error, failed_at,
                                  priority, seq, run_at, enqueued_at, started_at)
    select id, queue, function_id, payload, 3, 'LookupError: no order ' || n, t, 0, n, t, t, t
    from {JOBS}"""
# As if every dead letter had once been redriven, in one action.
REDRIVEN = """
    insert into iii._audit (actor, action, queue, job_id)
    select 'ops', 'redrive', queue, id from iii.dead_letters"""


def load(connection, sizes):
    # All of the history is within the charts' hour, which is the worst case for them.
    connection.execute(FINISHED, {"count": sizes.finished, "start": 3600, "span": 3600})
    connection.execute(WAITING, {"count": sizes.waiting, "start": 600, "span": 600})
    connection.execute(DEAD, {"count": sizes.dead, "start": 7200, "span": 3000})
    connection.execute(REDRIVEN)
    # Workers would have done this as the jobs ended.
    began = time.perf_counter()
    while connection.execute("select iii._count_attempts()").fetchone()[0]:
        pass
    print(f"Counting the history took {time.perf_counter() - began:.1f} s.", flush=True)
    connection.execute("vacuum analyze")
    connection.execute("checkpoint")


def timed(label, action, runs=5):
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        action()
        times.append((time.perf_counter() - began) * 1000)
    print(f"{label:68.68} {statistics.median(times):9.1f} {max(times):9.1f}", flush=True)


def command(*arguments):
    done = subprocess.run([*III_PG, *arguments], capture_output=True, text=True)
    # With no worker, `doctor` rightly finds problems.
    assert done.returncode == 0 or "Error: found" in done.stderr, done.stderr


def get(url, headers=()):
    with build_opener(ProxyHandler({})).open(Request(url, headers=dict(headers))) as response:
        return response.read()


@contextmanager
def dashboard():
    arguments = [*III_PG, "dashboard", "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@contextmanager
def open_tabs(root, pages):
    """Each page refreshes as it does in a browser."""
    closed = threading.Event()

    def tab(page):
        while not closed.wait(2):
            get(root + page, {"III-Refresh": "1"})

    tabs = [threading.Thread(target=tab, args=[page]) for page in pages]
    for each in tabs:
        each.start()
    try:
        yield
    finally:
        closed.set()
        for each in tabs:
            each.join()


def drain_rate(client, connection, jobs):
    client.enqueue_many("noop", range(jobs), queue="drain")
    connection.execute("vacuum analyze iii._jobs")
    connection.execute("checkpoint")
    began = time.perf_counter()
    command("worker", "handlers", "-q", "drain", "--burst", "--log-level", "error")
    return jobs / (time.perf_counter() - began)


def measure(url, connection, drain):
    client = register_worker(url)
    # In the thick of the backlog, where finding its children costs most.
    (receipt,) = connection.execute(
        "select id::text from iii._finished where id < iii._first_id(now() - interval '5 min')"
        " order by _finished.id desc limit 1"
    ).fetchone()
    print(f"{'milliseconds':68} {'median':>9} {'worst':>9}")
    client.job(receipt)
    timed("iii.job(receipt)", partial(client.job, receipt), 200)
    lookup = "select * from iii.job_status where id = %s"
    timed(lookup, partial(connection.execute, lookup, [receipt], prepare=False), 200)
    stats = "select * from iii.queue_stats"
    timed(stats, partial(connection.execute, stats))
    for line in (
        "--version",
        "status",
        "jobs list",
        f"jobs show {receipt}",
        "dlq errors",
        "doctor",
    ):
        timed(f"iii-pg {line}", partial(command, *line.split()))

    searches = ["", "status=running", "status=queued", "status=cancelled", "status=dead"]
    searches += ["queue=q1", "queue=quiet", "function_id=none", "error=none", f"parent={receipt}"]
    searches += ["payload=" + quote('{"order":-1}'), "q=1", "q=ord_none", "function=none"]
    searches += [f"q={receipt[-12:]}", "q=ord_none&status=queued", "q=ord_none&queue=quiet"]
    pages = ["", "queue?queue=q1", *(f"jobs?{search}" for search in searches), f"jobs/{receipt}"]
    with dashboard() as root:
        pages += [
            "groups?queue=q1",
            "dead",
            "dead?q=ord_none",
            "dead/discard",
            "jobs/cancel?queue=q0",
            "jobs/erase?payload=" + quote('{"order":1}'),
            "workers",
            "schedules",
            "topics",
        ]
        for page in [*pages, "audit", "audit?actor=none"]:
            timed(f"GET /{page}", partial(get, root + page))
        said = re.search("Looked at [^<]*", get(root + "jobs?q=ord_none").decode())
        print("A search for a bare id that no job has:", said[0])
        alone, watched = [], []
        for _ in range(3 if drain else 0):
            alone.append(drain_rate(client, connection, drain))
            with open_tabs(root, ["", "", "jobs", "dead"]):
                watched.append(drain_rate(client, connection, drain))
    for label, rates in ("no page open", alone), ("four pages open", watched):
        print(f"jobs a second, {label}:", ", ".join(f"{rate:,.0f}" for rate in rates))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--finished", type=int, default=5_000_000)
    parser.add_argument("--waiting", type=int, default=1_000_000)
    parser.add_argument("--dead", type=int, default=50_000)
    parser.add_argument("--drain", type=int, default=300_000, help="jobs in each timed drain")
    sizes = parser.parse_args()
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        url = os.environ["III_DATABASE_URL"] = cluster.create_database()
        os.chdir(folder)
        Path("handlers.py").write_text(HANDLERS)
        migrate(url, load_config({"queue_configs": QUEUES}))
        with psycopg.connect(url, autocommit=True) as connection:
            load(connection, sizes)
            measure(url, connection, sizes.drain)


if __name__ == "__main__":
    main()
