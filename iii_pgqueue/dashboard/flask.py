"""The dashboard in a Flask application."""

from __future__ import annotations

from collections.abc import Callable

from flask import Flask, abort, request
from werkzeug import Response

from iii_pgqueue.dashboard.app import Dashboard
from iii_pgqueue.errors import ConfigError


def mount(
    app: Flask,
    *,
    authorize: Callable[[], object],
    url_prefix: str = "/iii",
    read_only: bool = False,
) -> None:
    """Serve the dashboard under `url_prefix`. Call `init_app` first.

    `authorize` runs in each request. It returns the user's name, which the audit log records, to
    let them in; or a response, such as a redirect to the login page. Anything else is a 403.
    """
    if not callable(authorize):
        raise ConfigError("authorize must be a function that returns the user's name, or None")
    if "iii" not in app.extensions:
        raise ConfigError("call iii_pgqueue.contrib.flask.init_app before mounting the dashboard")
    dashboard = Dashboard(lambda: app.extensions["iii"].internals.router.pool, read_only)

    def view(path: str = "") -> Response:
        user = app.ensure_sync(authorize)()
        if isinstance(user, Response):
            return user
        if user is True:
            raise ConfigError("authorize must return the user's name for the audit log, not True")
        if not isinstance(user, str) or not user:
            abort(403)
        return dashboard.respond(request, path, user)

    if protection := app.extensions.get("csrf"):
        protection.exempt(view)  # Flask-WTF's, whose token our forms lack; we check our own
    for rule in ("/", "/<path:path>"):
        app.add_url_rule(
            url_prefix.rstrip("/") + rule, "iii_dashboard", view, methods=["GET", "POST"]
        )
