"""Refuses a POST that another site made the browser send. It needs no secret and no session."""

from __future__ import annotations

import re
import secrets

from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden

_COOKIE = "iii_csrf"


def token(request: Request) -> str:
    known = request.cookies.get(_COOKIE, "")
    return known if re.fullmatch(r"[0-9a-f]{32}", known) else secrets.token_hex(16)


def remember(response: Response, request: Request, value: str, root: str) -> None:
    if request.cookies.get(_COOKIE) != value:
        response.set_cookie(
            _COOKIE, value, path=root, secure=request.is_secure, httponly=True, samesite="Lax"
        )


def check(request: Request) -> None:
    # The token alone won't do: another port or subdomain can set our cookie.
    if site := request.headers.get("Sec-Fetch-Site"):
        ours = site == "same-origin"
    elif request.origin is None or request.origin.partition("://")[2] == request.host:
        ours = True
    else:
        raise Forbidden(
            f"That request came from {request.origin}, and was addressed to {request.host}. "
            "If both are this dashboard, its proxy must pass on the Host header, with its port."
        )
    given = request.form.get("csrf", "").encode()
    if not ours or not secrets.compare_digest(given, token(request).encode()):
        raise Forbidden("That request did not come from this dashboard. Reload, and try again.")
