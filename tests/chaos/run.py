"""`make chaos`: many jobs under many faults, then a check of every effect.

The seed fixes the jobs and the order of the faults. What each fault hits is up to the machine.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from random import Random, randrange

from psycopg.conninfo import make_conninfo

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from chaos.checker import check
from chaos.havoc import FAULTS, ROLE, Havoc
from chaos.trees import REDRIVABLE
from chaos.workload import Workload
from iii_pgqueue.devdb.cluster import Cluster
from support import ROOT, Database, Project

_BACKLOG = "iii.job_status where finished_at is null and function_id <> 'tick'"
_UNFINISHED = f"""select (select count(*) from {_BACKLOG})
    + (select count(*) from iii.dead_letters where queue = 'held')
    + (select count(*) from {REDRIVABLE}) + (select count(*) from iii._wait_checks)"""


def deal(count, seed):
    """`count` faults, in proportion to their weights, and every kind if there is room."""
    deck = [*FAULTS, *(name for name, weight in FAULTS.items() for _ in range(weight - 1))]
    faults = (deck * count)[:count]
    Random(seed).shuffle(faults)
    return faults


def run(folder, jobs, faults, seed, sabotage=lambda db: None, patience=45):
    """Returns the problems that were found. The workers' logs are left in `folder`."""
    # A small WAL keeps the recovery from each crash short.
    settings = {"fsync": "on", "max_connections": 400, "max_wal_size": "64MB"}
    settings["wal_level"] = "logical"
    with (
        Cluster(settings) as server,
        _project(folder, make_conninfo(server.url, user=ROLE)) as project,
    ):
        db = Database(server.url)
        workload = Workload(db, Random(seed))
        sabotage(db)
        project.env["PYTHONPATH"] = str(ROOT / "tests")
        runs = Path(tempfile.mkdtemp(prefix="runs-", dir=folder))
        project.env["CHAOS_RUNS"] = str(runs)
        havoc, share = Havoc(server, project, db, Random(seed)), -(-jobs // len(faults))
        _wait(havoc, 30, lambda: db.count("iii.workers") == 3)

        for number, fault in enumerate(faults, 1):
            workload.produce(share)
            time.sleep(havoc.random.uniform(0, 0.1))
            running = db.count("iii.job_status where status = 'running'")
            getattr(havoc, fault)()
            print(f"{number:4} {fault:16} {running:4} running {db.count(_BACKLOG):7} unfinished")
            # Let them catch up, so that the jobs are spread over the faults.
            _wait(havoc, 2, lambda: db.count(_BACKLOG) < share)

        havoc.thaw()
        _drain(db, workload, havoc, patience)
        havoc.stop()
        outcomes = db.rows("select outcome, count(*) from iii.attempts group by 1 order by 2 desc")
        print(f"{db.count('iii.job_status')} jobs; attempts: {dict(outcomes)}")
        reruns = db.rows("select cause, count(*) from iii.reruns group by 1 order by 2 desc")
        print(f"reruns: {dict(reruns)}")
        print(f"{len(faults)} faults: {dict(Counter(faults))}")
        return havoc.problems + check(db, workload.acknowledged, runs)


@contextmanager
def _project(folder, url):
    project = Project(folder, url)
    try:
        yield project
    finally:
        with redirect_stdout(None):  # or it would print the log of every worker there ever was
            project.close()


def _drain(db, workload, havoc, patience):
    """Until all is done or nothing moves. The checker then names what is left."""

    def unfinished():
        workload.settle()  # each time, since a death leaves the number as it is
        return db.value(_UNFINISHED)

    while left := unfinished():
        if not _wait(havoc, patience, lambda left=left: unfinished() != left):
            return


def _wait(havoc, seconds, condition):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        havoc.tend()
        if condition():
            return True
        time.sleep(0.1)
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=randrange(10**6))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    folder, began = tempfile.mkdtemp(prefix="iii-chaos-"), time.monotonic()
    print(f"seed {options.seed}; logs in {folder}")

    problems = run(folder, options.jobs, deal(options.faults, options.seed), options.seed)
    for problem in problems:
        print(f"FAILED: {problem}")
    if problems:
        sys.exit(f"seed {options.seed} failed; the logs are in {folder}")
    shutil.rmtree(folder)
    print(f"passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
