"""Groups on a standard queue: one tenant's wait behind another's flood, and what groups cost.

    python bench/groups.py [--scale 0.01] [flood] [many] [cost]

Each case runs `iii-pg worker` against a private PostgreSQL with its default settings.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psycopg

from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster

JOB_SECONDS = 0.02
HANDLERS = f"""
import asyncio
from iii_pgqueue import register_worker

iii = register_worker()

@iii.function("nothing", queue="q")
async def nothing(payload):
    pass

@iii.function("work", queue="q")
async def work(payload):
    await asyncio.sleep({JOB_SECONDS})
"""
FAIR = {"message_group_field": "tenant"}


class Rig:
    def __init__(self, url, folder, settings):
        self.url, self.folder = url, folder
        migrate(url, load_config({"queue_configs": {"q": settings}}))
        self.db = psycopg.connect(url, autocommit=True)

    def value(self, query):
        return self.db.execute(query).fetchone()[0]

    def until(self, query):
        while not self.value(query):
            time.sleep(0.2)

    def fill(self, function, jobs, tenant, per_call=1000, settings=None):
        """`tenant` is SQL, in which `n` is the job's number."""
        self.db.execute(
            f"""select iii._insert('q', %s, string_agg(iii._uuid7()::text, e'\\n'),
                       string_agg(jsonb_build_object('tenant', {tenant})::text, e'\\n'),
                       null, null, %s)
                from generate_series(0, {jobs} - 1) n group by n / {per_call}
                order by n / {per_call}""",
            [function, settings],
        )

    @contextlib.contextmanager
    def worker(self):
        process = subprocess.Popen(
            [sys.executable, "-m", "iii_pgqueue", "worker", "jobs", "--log-level", "error"],
            cwd=self.folder,
            env={**os.environ, "III_DATABASE_URL": self.url},
        )
        try:
            yield
        finally:
            process.terminate()
            process.wait()

    def drain_rate(self, jobs, tenant):
        """Jobs a second, with a worker that is already running."""
        began = self.value("select clock_timestamp()")
        self.fill("nothing", jobs, tenant)
        ours = f"from iii._finished where queue = 'q' and finished_at > '{began}'"
        self.until(f"select count(*) >= {jobs} {ours}")
        return self.value(
            f"select count(*) / extract(epoch from max(finished_at) - min(started_at)) {ours}"
        )


def flood(rig, scale):
    """The worker starts with none of the flood's checks run, so the first wait counts those."""
    jobs = int(1_000_000 * scale)
    with rig({**FAIR, "concurrency": 10}) as r:
        r.fill("work", jobs * 7 // 10, "'large'")
        r.fill("work", jobs * 3 // 10, "'large'", per_call=1)
        r.fill("work", 1, "'first'")
        with r.worker():
            r.until("select exists (select from iii._finished where group_key = 'first')")
            for n in range(20):
                r.fill("work", 1, f"'small {n}'")
                time.sleep(0.1)
            r.until("select count(*) = 20 from iii._finished where group_key like 'small%'")
        first = r.value("""select min(started_at) filter (where group_key = 'first')
                                  - min(started_at) from iii._finished""")
        later = r.value("""select max(started_at - enqueued_at) from iii._finished
                           where group_key like 'small%'""")
    for name, wait in (("as the worker starts", first), ("the worst of 20 later", later)):
        milliseconds = wait.total_seconds() * 1000
        print(f"behind {jobs:,} jobs, {name}: {milliseconds:.0f} ms")


def many(rig, scale):
    """The same 100 groups drain, alone and beside groups that are delayed or at their limit."""
    groups, jobs = int(100_000 * scale), int(50_000 * scale)
    rates = []
    for idle in (0, groups - 100):
        with rig({**FAIR, "concurrency": 100, "group_rate_limit": "1000000/h"}) as r, r.worker():
            r.db.execute(f"""insert into iii._group_starts
                             select now(), 1000000, 1000000, 'q', 'limited ' || n
                             from generate_series(0, {idle // 2} - 1) n""")
            r.until("select exists (select from iii.workers)")
            r.fill("nothing", idle // 2, "'limited ' || n")
            r.fill("nothing", idle // 2, "'delayed ' || n", settings='{"delay": 3600}')
            r.until("select not exists (select from iii._group_checks)")
            rates.append(r.drain_rate(jobs, "n %% 100"))
    compare(f"{groups:,} groups, all but 100 at their limit or delayed", *rates, "100 groups")


def cost(rig, scale):
    jobs, rates = int(100_000 * scale), []
    for keys in ({}, {**FAIR, "group_concurrency": 2}):
        with rig({**keys, "concurrency": 100}) as r, r.worker():
            r.until("select exists (select from iii.workers)")
            rates.append(r.drain_rate(jobs, "n %% 1000"))
    compare("1,000 groups with group_concurrency", *rates, "no groups")


def compare(name, base, rate, base_name):
    print(f"{name}: {rate:,.0f}/s, {rate / base:.0%} of {base:,.0f}/s with {base_name}")


@contextlib.contextmanager
def private_rig(handlers, settings):
    with Cluster({"fsync": "on"}) as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.py").write_text(handlers)
        made = Rig(server.url, folder, settings)
        with made.db:
            yield made


def parser_of(doc, cases):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    return parser


def main():
    cases = {case.__name__: case for case in (flood, many, cost)}
    options = parser_of(__doc__, cases).parse_args()
    for name in options.cases or cases:
        cases[name](partial(private_rig, HANDLERS), options.scale)


if __name__ == "__main__":
    main()
