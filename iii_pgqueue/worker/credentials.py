"""Lets the supervisor log in as a framework does, though it never imports the application.

A worker process tells it how it logged in. When the server later refuses that, a short-lived
process loads the application and logs in afresh.
"""

from __future__ import annotations

import json
import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.pq import PGconn, Ping

from iii_pgqueue.config.address import Address
from iii_pgqueue.db import login
from iii_pgqueue.errors import DatabaseUnavailable

_LOAD_SECONDS = 30.0
_PAUSE = 1.0
_PAUSE_IN_OUTAGE = 30.0


def describe(url: str) -> str:
    """What a process that has connected tells the supervisor."""
    return json.dumps(url.last_login or (url, url.role) if isinstance(url, Address) else url)


def address(description: str, load: Callable[[], str]) -> str:
    """The supervisor's URL. `load` imports the application, and returns the application's."""
    described = json.loads(description)
    if isinstance(described, str):
        return described
    conninfo, role = described
    asked_at = -math.inf

    def open_connection(defaults: Mapping[str, Any]) -> psycopg.Connection[Any]:
        nonlocal conninfo, asked_at
        timeout = defaults.get("connect_timeout", 10)
        try:
            return login.plain(conninfo, timeout)
        except psycopg.OperationalError:
            # Loading an application is slow, and in an outage it helps only if the host has moved.
            waited = time.monotonic() - asked_at
            probe = make_conninfo(conninfo, connect_timeout=2).encode()
            if waited < _PAUSE or (waited < _PAUSE_IN_OUTAGE and PGconn.ping(probe) != Ping.OK):
                raise
        try:
            conninfo = _log_in_afresh(load)
        finally:
            asked_at = time.monotonic()
        return login.plain(conninfo, timeout)

    return Address(conninfo, open_connection, role)


def _log_in_afresh(load: Callable[[], str]) -> str:
    answers, answer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.write(answer, json.dumps(_try_login(load)).encode())
        finally:
            os._exit(0)
    os.close(answer)
    try:
        ready = select.select([answers], [], [], _LOAD_SECONDS)[0]
        said = os.read(answers, 2**20) if ready else b""
    finally:
        os.close(answers)
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    report: dict[str, str] = json.loads(said or b'{"error": "it gave no answer"}')
    if "error" in report:
        raise DatabaseUnavailable(f"the application could not log in again: {report['error']}")
    return report["conninfo"]


def _try_login(load: Callable[[], str]) -> dict[str, str]:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)  # those are the supervisor's handlers
        url = load()
        login.connect(url)[0].close()
    except Exception as error:
        return {"error": str(error)}
    return {"conninfo": url.last_login[0] if isinstance(url, Address) and url.last_login else url}
