"""Django's part in each call and each attempt."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.utils import load_backend
from django.http import HttpRequest
from django.utils.connection import ConnectionProxy

from iii_pgqueue.attempt import Attempt, current
from iii_pgqueue.attempt.integration import Integration
from iii_pgqueue.config.address import Address
from iii_pgqueue.contrib import conninfo
from iii_pgqueue.contrib.django import attempts, conf
from iii_pgqueue.errors import ConfigError
from iii_pgqueue.sync_async import Op, in_event_loop


class DjangoIntegration(Integration):
    def __init__(self) -> None:
        self._url: tuple[list[Any] | None, str] = None, ""

    def in_request(self) -> bool:
        # Django keeps the request nowhere but in its callers' arguments. A module that the first
        # request happens to import is no part of it.
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "<module>":
                break
            if isinstance(frame.f_locals.get("request"), HttpRequest):
                return True
        return False

    def database_url(self) -> str:
        # Every thread's connection shares this dict, which the test runner edits in place.
        live = connections.settings.get(conf.alias())
        if _identity(live) != self._url[0]:
            self._url = _url_of(conf.alias())
        return self._url[1]

    def connection(self, locking: bool = False) -> object | None:
        attempt = current.get()
        if attempt is None or (attempt.succeeded and attempt.context.caller is not None):
            if locking and not connections[conf.alias()].in_atomic_block:
                return None
            # A proxy, since an async call reaches the connection from another thread.
            return ConnectionProxy(connections, conf.alias())
        if in_event_loop():
            return None
        # In a job, only an `atomic()` that is apart from the job's transaction is joined.
        connection = connections[conf.alias()]
        if getattr(connection, "joined", None) is not None:
            return None
        for each in attempt.participants:
            if isinstance(each, attempts.OwnBlocks) and each.wrapper is connection:
                return connection if each.open_block() else None
        return connection if connection.atomic_blocks else None  # a thread that the handler started

    async def run_in_test_thread(self, function: Callable[[], Any]) -> Any:
        return await sync_to_async(function)()

    def attempt(self, attempt: Attempt, body: Op[None]) -> Op[None]:
        attempts.after_attempt.set([])
        if attempt.context.caller is not None:
            return attempts.in_test(attempt, body)
        return (attempts.in_loop if in_event_loop() else attempts.in_thread)(attempt, body)


def _url_of(alias: str) -> tuple[list[Any], str]:
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise ConfigError(f"III['DATABASE'] must name a PostgreSQL database, and {alias!r} is not")
    live = connections.settings[alias]
    # Django's pool is for requests: a worker would keep its connections for good.
    options = {key: value for key, value in live["OPTIONS"].items() if key != "pool"}
    backend, settings = load_backend(live["ENGINE"]).DatabaseWrapper, live | {"OPTIONS": options}

    def open_connection(defaults: Mapping[str, Any]) -> Any:
        wrapper = backend(dict(settings), alias)
        return wrapper.get_new_connection({**defaults, **wrapper.get_connection_params()})

    # From the settings alone, since a backend may call a service for each password.
    named = {
        "dbname": "NAME",
        "user": "USER",
        "password": "PASSWORD",
        "host": "HOST",
        "port": "PORT",
    }
    name = conninfo(options | {key: live[entry] for key, entry in named.items() if live[entry]})
    address = Address(name, open_connection, options.get("assume_role"))
    return _identity(live), address


def _identity(live: Mapping[str, Any] | None) -> list[Any]:
    """The settings that say which database this is. A backend may keep its own notes among them."""
    keys = "ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT"
    return [] if live is None else [*(live[key] for key in keys), dict(live["OPTIONS"])]
