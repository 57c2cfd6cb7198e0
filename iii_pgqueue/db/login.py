"""Opens a psycopg connection, from a URL or by asking the framework that names the database."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from iii_pgqueue.config import redact
from iii_pgqueue.config.address import Address
from iii_pgqueue.errors import DatabaseUnavailable
from iii_pgqueue.sync_async import in_event_loop

# So that a peer that has vanished is noticed in seconds, not hours. The URL overrides them.
_DEFAULTS: dict[str, Any] = {
    "fallback_application_name": "iii-pgqueue",
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 16_000,
}
_SOCKET_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


class _Psycopg(psycopg.Connection[Any]):
    def __del__(self, *_: object) -> None:
        """No warning: a client needs no closing, and libpq's handle closes itself."""


def connect(url: str, timeout: int = 10) -> tuple[psycopg.Connection[Any], str | None]:
    """A new connection, and the role that its statements must run as, if not the login's."""
    try:
        if not isinstance(url, Address):
            return plain(url, timeout), None
        if not in_event_loop():
            return _through_framework(url, timeout)
        with ThreadPoolExecutor(1) as thread:  # Django refuses to connect in a loop's thread
            return thread.submit(_through_framework, url, timeout).result()
    except Exception as error:  # an application's own code may raise anything
        cause = error if isinstance(error, psycopg.Error) else f"{type(error).__name__}: {error}"
        raise DatabaseUnavailable(redact(f"can't reach the database: {cause}", url)) from None


def plain(conninfo: str, timeout: int) -> psycopg.Connection[Any]:
    settings: dict[str, Any] = _defaults(conninfo, timeout) | conninfo_to_dict(conninfo)
    settings["client_encoding"] = "UTF8"
    return _Psycopg.connect(**settings, prepare_threshold=None)


def close_with(owner: object, connection: psycopg.Connection[Any]) -> None:
    """Keep a framework's connection object for as long as `owner` uses its socket."""
    if not isinstance(connection, _Psycopg):
        # Not at exit, when another thread may still be using it.
        weakref.finalize(owner, _close, connection, os.getpid()).atexit = False


def _close(connection: psycopg.Connection[Any], pid: int) -> None:
    if pid == os.getpid():  # after a fork, it is the parent's
        connection.close()


def _defaults(conninfo: str, timeout: int) -> dict[str, Any]:
    settings: dict[str, Any] = dict(_DEFAULTS)
    if "PGCONNECT_TIMEOUT" not in os.environ:
        settings["connect_timeout"] = timeout
    if "," in str(conninfo_to_dict(conninfo).get("host", "")):
        settings["target_session_attrs"] = "read-write"
    return settings


def _through_framework(url: Address, timeout: int) -> tuple[psycopg.Connection[Any], str | None]:
    made = url.open(_defaults(url, timeout))
    try:
        role = url.role or _role_taken(made)
        made.commit()
        psycopg3 = hasattr(made, "pgconn")
        given = made.info.get_parameters() if psycopg3 else made.info.dsn_parameters
        conninfo = _login_of(url, given, made.info.password)
        url.last_login = conninfo, role
        if not psycopg3:
            # We can't drive psycopg2's connection, but we can log in as it just did.
            with closing(made):
                return plain(conninfo, timeout), role
        made.prepare_threshold = None
        if made.info.encoding != "utf-8":
            made.execute("set client_encoding = 'UTF8'")
            made.commit()
        _keep_alive(made.fileno(), given)
    except BaseException:
        made.close()
        raise
    return made, role


def _login_of(url: str, given: Mapping[str, str], password: str | None) -> str:
    """The settings that a connection was made with, but not tied to the one server it reached."""
    named = conninfo_to_dict(url)
    settings: dict[str, Any] = {**given, "password": password, "hostaddr": named.get("hostaddr")}
    if "," in str(named.get("host", "")):
        settings |= {"host": named["host"], "port": named.get("port")}
    return make_conninfo(**{key: value for key, value in settings.items() if value})


def _role_taken(connection: Any) -> str | None:
    """The role that the application's own code has set, as from SQLAlchemy's `connect` event."""
    with closing(connection.cursor()) as cursor:
        cursor.execute("select nullif(current_user, session_user)::text as role")
        row = cursor.fetchone()
    role: str | None = row["role"] if isinstance(row, Mapping) else row[0]
    return role


def _keep_alive(fd: int, given: Mapping[str, str]) -> None:
    """Our defaults for a silent peer, where the framework could not pass them to libpq."""
    with socket.socket(fileno=os.dup(fd)) as shared:
        shared.setblocking(False)  # as libpq has it: the flag is shared, and Python may clear it
        for key, name in _SOCKET_OPTIONS.items():
            if key not in given and hasattr(socket, name):
                with suppress(OSError):  # a Unix socket has no such options
                    shared.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _DEFAULTS[key])
