"""The dashboard as a WSGI app of its own, which must itself decide who may use it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from hmac import compare_digest
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.middleware.proxy_fix import ProxyFix

from iii_pgqueue.dashboard.app import Dashboard
from iii_pgqueue.db.call import os_user

_LOOPBACK = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Standalone:
    def __init__(self, dashboard: Dashboard, credential: str | None = None) -> None:
        """`credential` is `USER:PASSWORD`. Without one, serve this only on loopback."""
        self._dashboard = dashboard
        self._credential = credential
        # These two headers change only the links and the cookie of whoever sent them.
        self._app = ProxyFix(self._serve, x_for=0, x_proto=1, x_prefix=1)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._app(environ, start_response)

    def _serve(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._respond(Request(environ))(environ, start_response)

    def _respond(self, request: Request) -> Response:
        if self._credential is None:
            # Or any web site could point its own name at 127.0.0.1, and read the pages.
            if not _LOOPBACK.fullmatch(request.headers.get("Host", "")):
                return Response("Without a login, this answers only as localhost.\n", 403)
            actor = os_user()
        else:
            login = request.authorization
            given = f"{login.username}:{login.password}" if login and login.type == "basic" else ""
            if not compare_digest(given.encode(), self._credential.encode(errors="replace")):
                challenge = {"WWW-Authenticate": 'Basic realm="iii-pgqueue", charset="UTF-8"'}
                return Response("Log in to see the dashboard.\n", 401, challenge)
            actor = given.partition(":")[0]
        return self._dashboard.respond(request, request.path.removeprefix("/"), actor)
