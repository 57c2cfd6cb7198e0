"""The templates and the static files, and the headers that every answer has."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from werkzeug import Request, Response

from iii_pgqueue.dashboard.pages import LIVE
from iii_pgqueue.dashboard.request import FILTERS, RequestContext
from iii_pgqueue.db.jobs import STATUSES
from iii_pgqueue.errors import in_users_terms
from iii_pgqueue.operations import wording, workflows

ASSETS = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_HERE = Path(__file__).parent


def _visible(value: object) -> object:
    """Control characters are spelled out, since some reorder the text around them."""
    return "\n".join(map(wording.printable, value.split("\n"))) if type(value) is str else value


_templates = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    in_users_terms=in_users_terms,
    FILTERS=FILTERS,
    STATUSES=STATUSES,
    COUNTED=[*LIVE, "dead"],
)
_templates.filters["progress"] = workflows.progress
_templates.filters["number"] = "{:,}".format
for _name in ("counted", "duration", "elapsed", "in_zone", "indented", "relative", "timestamp"):
    _templates.filters[_name] = getattr(wording, _name)


def render(
    context: RequestContext, name: str, values: dict[str, Any], status: int = 200
) -> Response:
    template = _templates.get_template(f"{name}.html")
    page = template.render(values, context=context, url=context.url, args=context.args)
    return Response(page, status, mimetype="text/html")


def asset(request: Request, name: str) -> Response:
    response = Response((_HERE / "static" / name).read_bytes(), mimetype=ASSETS[name])
    response.add_etag()
    response.make_conditional(request)
    del response.headers["Date"]  # the server adds its own, and two are invalid
    response.headers["Cache-Control"] = "private, no-cache"
    return response
