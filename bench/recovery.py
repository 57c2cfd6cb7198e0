"""Seconds from a kill until the victim's job runs again, with default settings.

.venv/bin/python bench/recovery.py [--runs 5] [--backlog 0]
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg

from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster

HANDLERS = """
import os, time
from iii_pgqueue import register_worker

iii = register_worker()

@iii.function("long")
def long(_):
    with open("starts", "a") as starts:
        starts.write(f"{os.getpid()} {time.monotonic()}\\n")
    time.sleep(3600)
"""
# The fault, the signal, whether the whole worker gets it, and how many workers there are.
CASES = [
    ("a child is killed", signal.SIGKILL, False, 1),
    ("a worker is killed; another is running", signal.SIGKILL, True, 2),
    ("the only worker is killed and restarted", signal.SIGKILL, True, 1),
    ("a worker goes silent, as if its host were lost", signal.SIGSTOP, True, 2),
]


def measure(url: str, folder: Path, number: int, whole: bool, count: int, backlog: int) -> float:
    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "iii_pgqueue", "worker", "jobs", "--database-url", url]
        return subprocess.Popen(
            command, cwd=folder, stderr=subprocess.DEVNULL, start_new_session=True
        )

    def run(n: int) -> tuple[int, float]:
        while len(lines := (folder / "starts").read_text().splitlines()) < n:
            time.sleep(0.01)
        pid, moment = lines[n - 1].split()
        return int(pid), float(moment)

    (folder / "jobs.py").write_text(HANDLERS)
    (folder / "starts").touch()
    migrate(url)
    with psycopg.connect(url) as connection:
        # The worst place for the victim: a search for it walks the whole backlog first.
        connection.execute("select iii.enqueue('default', 'long', null, priority => 1)")
        connection.execute(
            "select count(iii.enqueue('default', 'other', null, delay => '1 day'))"
            " from generate_series(1, %s)",
            [backlog],
        )
    workers = [start() for _ in range(count)]
    try:
        pid, _ = run(1)
        time.sleep(random.uniform(1, 2))  # so that the kill comes anywhere between two heartbeats
        killed = time.monotonic()
        os.kill(-os.getpgid(pid) if whole else pid, number)
        if whole and count == 1:
            workers.append(start())
        return run(2)[1] - killed
    finally:
        for worker in workers:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--backlog", type=int, default=0, help="other jobs in the victim's queue")
    options = parser.parse_args()
    os.environ.pop("III_LIVENESS_SECONDS", None)
    with Cluster() as server:
        for name, *fault in CASES:
            seconds = []
            for _ in range(options.runs):
                with tempfile.TemporaryDirectory() as folder:
                    url = server.create_database()
                    seconds.append(measure(url, Path(folder), *fault, options.backlog))
            median, worst = statistics.median(seconds), max(seconds)
            print(f"{name:48} median {median:5.2f} s, worst {worst:5.2f} s", flush=True)


if __name__ == "__main__":
    main()
