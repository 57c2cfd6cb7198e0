"""Stored schedules at scale: what an idle worker costs, and how soon a crowd of ticks fires.

python bench/schedules.py [--stored 100000] [--due 10000] [--idle 15]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg

from iii_pgqueue import register_worker
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster
from workflows import cpu_seconds, parent_of

JOBS = """
from iii_pgqueue import register_worker
iii = register_worker()
iii.function("noop")(lambda payload: None)
"""
WORKERS = 3
# Real puts would take most of the run, so the schedules that never come due are copies of one.
COPY = """
    insert into iii._schedules
    select (jsonb_populate_record(s, jsonb_build_object('name', 'idle ' || n))).*
    from iii._schedules s, generate_series(2, %s) n"""
FIRED = """
    select count(*), count(distinct metadata ->> 'schedule'),
           extract(epoch from max(enqueued_at) - %(tick)s),
           extract(epoch from max(finished_at) - %(tick)s), count(finished_at)
    from iii.job_status"""


def measure(url, folder, options):
    iii = register_worker(url)
    noop = iii.function("noop")(lambda payload: None)
    db = psycopg.connect(url, autocommit=True)
    iii.schedules.put("idle 1", "0 0 29 2 *", noop.bind(None))
    db.execute(COPY, [options.stored - options.due])
    db.execute("update iii._schedules set stored_count = null")

    Path(folder, "jobs.py").write_text(JOBS)
    command = [sys.executable, "-m", "iii_pgqueue", "worker", "jobs", "--log-level", "warning"]
    env = {**os.environ, "III_DATABASE_URL": url}
    workers = [subprocess.Popen(command, cwd=folder, env=env) for _ in range(WORKERS)]
    try:
        while db.execute("select count(*) from iii.workers").fetchone()[0] < WORKERS:
            time.sleep(0.1)

        # Each has an expression of its own, so that no worker can reuse another schedule's ticks.
        lead = options.idle + 5 + options.due / 500
        tick = (datetime.now(UTC) + timedelta(seconds=lead)).replace(microsecond=0)
        began = time.monotonic()
        with db.transaction():
            for n in range(options.due):
                years = f"{tick.year},{2100 + n % 100},{2100 + n // 100 % 100}"
                cron = f"{tick.second} {tick.minute} {tick.hour} {tick.day} {tick.month} * {years}"
                iii.schedules.put(f"due {n}", cron, noop.bind({"n": n}), connection=db)
        print(f"put: {options.due / (time.monotonic() - began):,.0f} a second")

        time.sleep(2)
        if datetime.now(UTC) + timedelta(seconds=options.idle) > tick:
            sys.exit("the puts took too long to leave time for the idle measurement")
        ours, server = workers[0].pid, parent_of(db.info.backend_pid)
        before = cpu_seconds(ours), cpu_seconds(server)
        time.sleep(options.idle)
        share = (cpu_seconds(ours) - before[0]) / options.idle
        server_share = (cpu_seconds(server) - before[1]) / options.idle / WORKERS
        print(
            f"idle, with {options.stored:,} schedules: a worker and its supervisor use {share:.2%} "
            f"of a core, and the server, for each, {server_share:.2%}"
        )

        deadline = tick + timedelta(seconds=60)
        while True:
            time.sleep(0.5)
            jobs, names, fired, ended, done = db.execute(FIRED, {"tick": tick}).fetchone()
            if done >= options.due or datetime.now(UTC) > deadline:
                break
        print(
            f"{options.due:,} due, {WORKERS} workers: {jobs:,} jobs of {names:,} schedules"
            f"; the last was enqueued after {fired or 0:.2f} s, and ended after {ended or 0:.2f} s"
        )
        return jobs == names == options.due
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
        db.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=100_000)
    parser.add_argument("--due", type=int, default=10_000)
    parser.add_argument("--idle", type=float, default=15, help="seconds")
    arguments = parser.parse_args()
    with Cluster({}) as cluster, tempfile.TemporaryDirectory() as folder:
        url = cluster.create_database("schedules")
        migrate(url)
        sys.exit(0 if measure(url, folder, arguments) else "a schedule did not fire exactly once")
