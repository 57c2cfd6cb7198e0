"""The PostgreSQL and Redis servers that the measurements run on."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import redis
from psycopg.conninfo import conninfo_to_dict

from iii_pgqueue.devdb.cluster import Cluster

GRAPHILE = Path(sys.prefix, "node_modules", "graphile-worker")
REDIS_PERSISTENCE = "periodic snapshots, no append-only file (its default): a crash loses jobs"
# Room for 50 workers. Every other setting is PostgreSQL's default.
SETTINGS = {"fsync": "on", "synchronous_commit": "on", "max_connections": "400"}


def url_with(url, **changes):
    """A URL in the one spelling that every driver here reads, a Unix socket included."""
    options = conninfo_to_dict(url) | changes
    return f"postgresql:///{options.pop('dbname')}?{urlencode(options, safe='/')}"


class Postgres:
    def __init__(self, url, admin):
        self.url, self.admin = url, admin

    def show(self, setting):
        return self.admin.execute(f"show {setting}").fetchone()[0]

    @contextlib.contextmanager
    def database(self, copy_of=None):
        name = f"bench_{uuid.uuid4().hex}"
        statement = f"create database {name}"
        if copy_of:
            statement += f" template {conninfo_to_dict(copy_of)['dbname']}"
            if self.admin.info.server_version >= 150000:
                statement += " strategy file_copy"  # The default writes it all to the WAL.
        self.admin.execute(statement)
        try:
            yield url_with(self.url, dbname=name)
        finally:
            self.admin.execute(f"drop database {name} with (force)")


@contextlib.contextmanager
def postgres(url=None):
    """The server at `url`, or else a private one."""
    with contextlib.ExitStack() as stack:
        if url is None:
            url = stack.enter_context(Cluster(settings=SETTINGS)).url
        server = Postgres(url, stack.enter_context(psycopg.connect(url, autocommit=True)))
        for setting in ("fsync", "synchronous_commit", "full_page_writes"):
            if server.show(setting) != "on":
                raise SystemExit(f"{setting} is not on, so the figures would mean nothing.")
        yield server


def has_redis():
    return shutil.which("redis-server") is not None


def lacking(program):
    """Why the peers that need this program can't run, if they can't."""
    if not shutil.which(program):
        return f"{program} is not on PATH"
    if program == "node":
        if node_version() < (22, 18):
            return "it needs Node 22.18 or later"
        if not GRAPHILE.exists():
            return f"{GRAPHILE} is missing: `make bench` installs it"
    return None


def node_version():
    banner = subprocess.check_output(["node", "--version"], text=True)
    return tuple(map(int, banner.removeprefix("v").split(".")[:2]))


def redis_version():
    banner = subprocess.check_output(["redis-server", "--version"], text=True)
    return banner.partition("v=")[2].split()[0]


@contextlib.contextmanager
def private_redis():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="iii-bench-") as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            url = f"redis://127.0.0.1:{port}"
            while not answers(url):
                if server.poll() is not None:
                    raise SystemExit("redis-server did not start.")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()
            server.wait()


def answers(url):
    with contextlib.suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
        return client.ping()
    return False
