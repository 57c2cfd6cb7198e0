"""The dashboard in a Flask application."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from uuid import UUID

from flask import Flask, request
from werkzeug import Response
from werkzeug.exceptions import Forbidden

from iii_pgqueue import codec
from iii_pgqueue.dashboard.app import Dashboard
from iii_pgqueue.errors import ConfigError

log = logging.getLogger("iii_pgqueue.dashboard")


@dataclass(frozen=True)
class Operator:
    """What `authorize` returns to let a user in. The audit log records `name`.

    No view returns one, so no refusal can be taken for it, as text such as "Unauthorized" could.
    """

    name: str | int | UUID
    read_only: bool = False

    def __post_init__(self) -> None:
        codec.name(self.name, "an Operator's name")


def mount(
    app: Flask,
    *,
    authorize: Callable[[], object],
    url_prefix: str = "/iii",
    read_only: bool = False,
) -> None:
    """Serve the dashboard under `url_prefix`. Call `init_app` first.

    `authorize` runs in each request, and returns an `Operator` to let the user in. Anything else
    refuses them: what a view may return is sent as the answer, and the rest is a 403.
    """
    if not callable(authorize):
        raise ConfigError("authorize must be a function that returns an Operator, or None")
    if "iii" not in app.extensions:
        raise ConfigError("call iii_pgqueue.contrib.flask.init_app before mounting the dashboard")
    prefix = url_prefix.rstrip("/")
    mounts = app.extensions.setdefault("iii_dashboard", [])
    if prefix in mounts:
        raise ConfigError(f"a dashboard is already mounted at {prefix}/")
    mounts.append(prefix)
    endpoint = "iii_dashboard" if len(mounts) == 1 else f"iii_dashboard_{len(mounts)}"
    dashboard = Dashboard(lambda: app.extensions["iii"].internals.router.pool, read_only)

    def iii_dashboard(path: str = "") -> Response:
        user = app.ensure_sync(authorize)()
        if isinstance(user, Operator):
            return dashboard.respond(request, path, str(user.name), user.read_only)
        return _refusal(app, user)

    @app.url_value_preprocessor
    def exempt(name: str | None, _values: object) -> None:
        """From Flask-WTF's check, since we have our own. It may be set up after this mount."""
        if name == endpoint and (protection := app.extensions.get("csrf")):
            protection.exempt(iii_dashboard)

    for rule in ("/", "/<path:path>"):
        app.add_url_rule(prefix + rule, endpoint, iii_dashboard, methods=["GET", "POST"])


def _refusal(app: Flask, answer: object) -> Response:
    if isinstance(answer, Response | tuple):
        return app.make_response(answer)
    if answer:
        _explain(type(answer).__name__)
    if answer and isinstance(answer, str | bytes | dict | list):
        return app.make_response((answer, 403))
    raise Forbidden


@cache
def _explain(kind: str) -> None:
    log.warning("authorize returned a %s, which refuses the user; to admit, Operator(name)", kind)
