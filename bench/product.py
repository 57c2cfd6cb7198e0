"""Drive iii-pgqueue as a user does: its commands, and its public SQL."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psycopg

from case import expect

III_PG = [str(Path(sys.executable).with_name("iii-pg"))]
MANAGE = [sys.executable, "manage.py"]
WORKER = [*III_PG, "worker", "jobs"]
FEATURE_WORKER = [*III_PG, "worker", "feature_app"]
DJANGO_WORKER = [*MANAGE, "iii", "worker"]
FLASK_WORKER = [sys.executable, "-m", "flask", "--app", "flask_app", "iii", "worker"]


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def configure(queues):
    Path(os.environ["III_CONFIG"]).write_text(json.dumps({"queue_configs": queues}))


def query(url, statement, params=None):
    """The first row of the answer, if the statement has one."""
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.execute(statement, params)
        return cursor.fetchone() if cursor.description else None


def count(url, relation):
    return query(url, f"select count(*) from {relation}")[0]


@contextlib.contextmanager
def workers(command, number=1):
    processes = [subprocess.Popen(command) for _ in range(number)]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(60)


def wait_until(url, condition, processes, seconds=0.25):
    """Poll rarely, since the poll shares its cores with the workers."""
    with psycopg.connect(url, autocommit=True) as conn:
        while not conn.execute(f"select {condition}").fetchone()[0]:
            expect("workers that exited", sum(p.poll() is not None for p in processes), 0)
            time.sleep(seconds)


def drain_rate(url, jobs):
    """Jobs a second, from the first claim until the database recorded the end of `jobs` jobs.

    That span contains the peers' (first handler start to last handler return).
    """
    expect("failed attempts", count(url, "iii.attempts where outcome <> 'completed'"), 0)
    done, span = query(
        url,
        """
        select count(distinct job_id), max(finished_at) - min(started_at)
        from (
            select job_id, started_at, finished_at from iii.attempts order by finished_at limit %s
        ) as earliest
        """,
        [jobs],
    )
    expect("jobs that ran", done, jobs)
    return jobs / span.total_seconds()
