"""Routes a request to a page or an action. Whoever calls it has decided that the user may."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.routing import Map, Rule
from werkzeug.utils import redirect

from iii_pgqueue.dashboard import actions, csrf, pages
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.errors import IIIError, InvalidInput
from iii_pgqueue.operations import wording
from iii_pgqueue.operations.cache import Cache

_HERE = Path(__file__).parent
_ASSETS = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_PAGES: dict[str, Callable[..., pages.Context]] = {
    "/": pages.queues,
    "/queue": pages.queue,
    "/jobs": pages.jobs,
    "/jobs/<receipt>": pages.job,
    "/dead": pages.dead,
    "/dead/<any(redrive, discard):action>": pages.confirm,
    "/workers": pages.workers,
    "/schedules": pages.schedules,
    "/audit": pages.audit,
}
_ACTIONS: dict[str, Callable[..., str]] = {
    "/<any(pause, resume):action>": actions.switch,
    "/<any(redrive, discard):action>": actions.resolve,
    "/cancel": actions.cancel,
}
_routes = Map(
    [Rule(path, endpoint=page, methods=["GET"]) for path, page in _PAGES.items()]
    + [Rule(path, endpoint=action, methods=["POST"]) for path, action in _ACTIONS.items()],
    merge_slashes=False,
).bind("")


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
_templates.filters["number"] = "{:,}".format
for _name in ("counted", "duration", "elapsed", "indented", "relative", "timestamp"):
    _templates.filters[_name] = getattr(wording, _name)


class Dashboard:
    def __init__(self, pool: Callable[[], Pool], read_only: bool = False) -> None:
        """`pool` is asked at each request, since a framework's database may change."""
        self._pool = pool
        self._read_only = read_only
        self._cache = Cache()

    def respond(self, request: Request, path: str, actor: str) -> Response:
        """`path` is the end of the request's path, past the mount point and its slash."""
        if path in _ASSETS:
            response = Response((_HERE / "static" / path).read_bytes(), mimetype=_ASSETS[path])
            response.add_etag()
            response.make_conditional(request)
            response.headers["Cache-Control"] = "private, no-cache"
        else:
            response = self._dispatch(request, path, actor)
            response.headers["Cache-Control"] = "no-store"
        response.headers.update(_HEADERS)
        return response

    def _dispatch(self, request: Request, path: str, actor: str) -> Response:
        root = quote(request.root_path + request.path.removesuffix(path))
        context = RequestContext(request, root, actor, self._pool(), self._cache)
        try:
            view, arguments = _routes.match(f"/{path}", request.method)
            if request.method != "POST":
                return self._page(context, view.__name__, view(context, **arguments))
            csrf.check(request)
            if not self._basics(context)["writable"]:
                raise Forbidden("This dashboard is read-only.")
            return redirect(view(context, **arguments), 303)
        except HTTPException as error:
            if isinstance(error.response, Response):
                return error.response
            status, message = error.code or 500, error.description
        except IIIError as error:
            status, message = 400 if isinstance(error, InvalidInput) else 503, str(error)
        return _render(context, "error", {"status": status, "message": message}, status)

    def _basics(self, context: RequestContext) -> dict[str, Any]:
        basics = context.read(context.reports.basics)
        return basics | {"writable": basics["writable"] and not self._read_only}

    def _page(self, context: RequestContext, name: str, values: pages.Context) -> Response:
        token = csrf.token(context.request)
        shared = {"basics": self._basics(context), "csrf": token, "notice": actions.notice(context)}
        response = _render(context, name, values | shared)
        csrf.remember(response, context.request, token, context.root)
        return response


def _render(
    context: RequestContext, name: str, values: pages.Context, status: int = 200
) -> Response:
    args = {k: v for k, v in context.request.args.items() if v or k == "cause"}
    template = _templates.get_template(f"{name}.html")
    page = template.render(values, context=context, url=context.url, args=args)
    return Response(page, status, mimetype="text/html")
