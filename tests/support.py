"""Shared by the tests: SQL, waiting for a condition, and real `iii-pg` processes."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psycopg

from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate

ROOT = Path(__file__).resolve().parent.parent
III_PG = [sys.executable, "-m", "iii_pgqueue"]
PREAMBLE = """\
import asyncio, os, sys, time
from pathlib import Path
from iii_pgqueue import *

iii = register_worker()


def mark(name):
    Path(name).touch()


def pause_until(name):
    while not Path(name).exists():
        time.sleep(0.01)

"""


def eventually(condition, timeout=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def doc_blocks(page, language):
    """The fenced code blocks of `docs/PAGE` that are marked with `language`."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


class Database:
    """Each statement has a connection of its own, so it survives a restart of the server."""

    def __init__(self, url):
        self.url = url

    def connect(self, **options):
        return psycopg.connect(self.url, prepare_threshold=None, **options)

    def rows(self, statement, *params):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description else []

    def column(self, statement, *params):
        return [row[0] for row in self.rows(statement, *params)]

    def value(self, statement, *params):
        (value,) = self.column(statement, *params)
        return value

    def count(self, relation, *params):
        return self.value(f"select count(*) from {relation}", *params)

    def declare(self, **queues):
        migrate(self.url, load_config({"queue_configs": queues}))

    def status(self, receipt):
        return self.value("select status from iii.job_status where id = %s", receipt)

    def outcomes(self, receipt):
        query = "select outcome from iii.attempts where job_id = %s order by attempt"
        return self.column(query, receipt)

    def until(self, receipt, status, timeout=30):
        eventually(lambda: self.status(receipt) == status, timeout)

    def until_drained(self, timeout=60):
        eventually(lambda: not self.count("iii.job_status where finished_at is null"), timeout)


class Project:
    """A user's folder, in which `iii-pg` runs. Handlers and tests signal with files in it."""

    def __init__(self, folder, url):
        self.folder = Path(folder)
        self.env = {**os.environ, "III_DATABASE_URL": url}
        self._processes = []
        self._numbers = itertools.count()

    def write(self, source, module="jobs"):
        """A module of handlers, after `PREAMBLE`."""
        (self.folder / f"{module}.py").write_text(PREAMBLE + textwrap.dedent(source))

    def run(self, *arguments, **options):
        options = {"cwd": self.folder, "env": self.env, "text": True, "timeout": 90} | options
        return subprocess.run([*III_PG, *arguments], capture_output=True, **options)

    def burst(self, *arguments, module="jobs"):
        done = self.run("worker", module, "--burst", *arguments)
        assert done.returncode == 0, done.stderr
        return done

    def worker(self, *arguments, module="jobs", **env):
        return self.spawn([*III_PG, "worker", module, *arguments], **env)

    def spawn(self, command, **env):
        """A process in a group of its own. Its `log` is the path of its output."""
        log = self.folder / f"process-{next(self._numbers)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env | env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self._processes.append(process)
        return process

    def mark(self, name):
        (self.folder / name).touch()

    def until(self, name, timeout=30):
        eventually((self.folder / name).exists, timeout)

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            print(process.log.read_text(errors="replace")[-4000:])  # shown if the test failed


def index_entries_read(db, index):
    return _statistic(db, "idx_tup_read from pg_stat_user_indexes where indexrelname = %s", index)


def rows_scanned(db, table):
    return _statistic(db, "seq_tup_read from pg_stat_user_tables where relname = %s", table)


def _statistic(db, source, name):
    """A session reports its counts when it ends, so this ends all the others."""
    others = """pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
                and backend_type = 'client backend'"""
    db.rows(f"select pg_terminate_backend(pid, 5000) from {others}")
    eventually(lambda: not db.count(others))
    return db.value(f"select {source}", name)
