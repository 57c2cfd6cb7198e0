"""A private PostgreSQL server, for `iii-pg dev`, the demo and tests."""

from __future__ import annotations

import os
import pwd
import subprocess
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import psycopg
from psycopg import sql

from iii_pgqueue.devdb.binaries import find_bindir
from iii_pgqueue.errors import DatabaseUnavailable

# Its input ends when the owner closes it or dies, so this cleans up even after SIGKILL.
_JANITOR = 'read -r _; "$1" stop -D "$2" -m immediate; rm -rf "$3"'


class Cluster:
    """A server that runs, in a temporary folder, for the length of a `with` block.

    It trusts whoever can connect. By default that is only its owner, through a Unix socket in a
    private folder; `port` also opens it to the whole machine, on the loopback address.
    """

    def __init__(
        self, settings: Mapping[str, object] | None = None, port: int | None = None
    ) -> None:
        self.settings = dict(settings or {})
        self.port = port
        self.bindir = find_bindir()

    def __enter__(self) -> Self:
        # Not $TMPDIR: a socket's path is limited to about 100 bytes.
        self._home = Path(tempfile.mkdtemp(prefix="iii-pg-", dir="/tmp"))
        self.data_dir = self._home / "data"
        self.log_file = self._home / "server.log"
        if account := _account():
            os.chown(self._home, account["user"], account["group"])
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "sh", self.bindir / "pg_ctl", self.data_dir, self._home],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            **account,
        )
        try:
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            self.run("initdb", "--no-sync", *options, self.data_dir)
            with (self.data_dir / "postgresql.conf").open("a") as conf:
                conf.write("include 'private.conf'\n")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # A line, not just a close: a forked child may hold the pipe open too.
        self._janitor.communicate(b"\n")

    @property
    def url(self) -> str:
        return self.url_for("postgres")

    def url_for(self, dbname: str) -> str:
        name = quote(dbname, safe="")
        if self.port:
            return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"
        return f"postgresql://postgres@/{name}?host={self._home}&port=5432"

    def create_database(self, name: str | None = None, template: str = "template0") -> str:
        """Create a database, with a fresh name unless one is given, and return its URL."""
        name = name or f"db_{uuid.uuid4().hex}"
        self._execute("create database {} template {}", name, template)
        return self.url_for(name)

    def drop_database(self, name: str) -> None:
        """Drop a database, disconnecting whoever still uses it."""
        self._execute("drop database {} with (force)", name)

    def start(self) -> None:
        """Start the server with the current `settings`, and wait until it takes connections."""
        settings = {
            "listen_addresses": "127.0.0.1" if self.port else "",
            "port": self.port or 5432,
            "unix_socket_directories": self._home,
            **self.settings,
        }
        conf = self.data_dir / "private.conf"
        conf.write_text("".join(f"{key} = {_quoted(value)}\n" for key, value in settings.items()))
        conf.chmod(0o644)
        try:
            self.run("pg_ctl", "start", "--wait", "-D", self.data_dir, "-l", self.log_file)
        except DatabaseUnavailable:
            log = "\n".join(self.log_file.read_text(errors="replace").splitlines()[-5:])
            raise DatabaseUnavailable(f"the local PostgreSQL did not start:\n{log}") from None

    def stop(self, mode: Literal["smart", "fast", "immediate"] = "fast") -> None:
        """Stop the server and keep its data. `immediate` is a crash: `start` then recovers."""
        self.run("pg_ctl", "stop", "--wait", "-D", self.data_dir, "-m", mode)

    def run(self, program: str, *arguments: str | Path) -> str:
        """Run one of PostgreSQL's programs as the server's user, and return what it printed."""
        try:
            done: subprocess.CompletedProcess[str] = subprocess.run(
                [self.bindir / program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                cwd=self._home,
                env={**os.environ, "LC_ALL": "C"},
                **_account(),
            )
        except OSError as error:
            raise DatabaseUnavailable(f"could not run {program}: {error}") from error
        if done.returncode:
            raise DatabaseUnavailable(f"{program} failed: {done.stderr.strip()}")
        return done.stdout

    def _execute(self, statement: str, *names: str) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))


def _account() -> dict[str, Any]:
    """The `subprocess` arguments that drop root, which PostgreSQL refuses to run as."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _quoted(value: object) -> str:
    return "'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"
