"""Shared by the frameworks' tests."""

import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

HERE = Path(__file__).parent
MANAGE = [sys.executable, "manage.py"]
FLASK = [sys.executable, "-m", "flask"]


def copy_into(project, folder):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(folder, project.folder, dirs_exist_ok=True, ignore=ignore)


def run(project, *command, status=0, **env):
    """What a command printed."""
    done = subprocess.run(
        command,
        cwd=project.folder,
        env=project.env | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=100,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def use_own_database(project, url):
    """The framework names the database. Whatever used the environment's would fail."""
    project.env["III_DATABASE_URL"] = f"postgresql:///none?host={project.folder}"
    project.env["DATABASE_URL"] = url


def through(driver, url):
    return url.replace("postgresql:", f"postgresql+{driver}:", 1)


def round_trips(cluster, db, start_worker, finish_job):
    """What the connection of a job sends, once an earlier job has opened it."""
    db.rows(f"alter database {conninfo_to_dict(db.url)['dbname']} set log_statement = 'all'")
    start_worker()
    finish_job("first")
    start = cluster.log_file.stat().st_size
    finish_job("second")
    log = cluster.log_file.read_bytes()[start:].decode(errors="replace")
    sent = re.findall(r"\[(\d+)\] LOG:  (?:statement|execute [^:]+): (.*)", log)
    (job,) = [pid for pid, statement in sent if "_begin_attempt" in statement]
    return [statement for pid, statement in sent if pid == job]


class Relay:
    """Passes a Unix socket's traffic on to the server, and counts the round trips."""

    def __init__(self, url):
        self._home = conninfo_to_dict(url)["host"]
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.url = url.replace(self._home, self._folder.name)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self._folder.name}/.s.PGSQL.5432")
        self._listener.listen()
        self._trips = 0
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def expecting(self, trips):
        before = self._trips
        yield
        assert self._trips - before == trips

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._folder.cleanup()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._pass_on, args=[client], daemon=True).start()

    def _pass_on(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(f"{self._home}/.s.PGSQL.5432")
            last = server
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                self._trips += source is client and last is server
                (server if source is client else client).sendall(data)
                last = source
