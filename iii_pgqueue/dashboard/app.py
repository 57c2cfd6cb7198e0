"""Routes a request to a page or an action. Whoever calls it has decided that the user may."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.routing import Map, Rule
from werkzeug.utils import redirect

from iii_pgqueue.dashboard import actions, csrf, notices, pages, questions
from iii_pgqueue.dashboard.rendering import ASSETS, HEADERS, asset, render
from iii_pgqueue.dashboard.request import RequestContext
from iii_pgqueue.db.call import LOCK_TIMEOUT, sqlstate_of
from iii_pgqueue.db.pool import Pool
from iii_pgqueue.db.reports import Reports
from iii_pgqueue.db.time_limit import PROMPT_SECONDS, TimeLimited
from iii_pgqueue.errors import DatabaseUnavailable, IIIError, InvalidInput
from iii_pgqueue.operations.cache import Cache

_PAGES: dict[str, Callable[..., pages.Context]] = {
    "/": pages.queues,
    "/queue": pages.queue,
    "/groups": pages.groups,
    "/jobs": pages.jobs,
    "/jobs/cancel": questions.confirm_cancel,
    "/jobs/erase": questions.confirm_erase,
    "/jobs/<receipt>": pages.job,
    "/jobs/<receipt>/<any(payload, result, metadata, progress):name>": pages.value,
    "/dead": pages.dead,
    "/dead/<any(redrive, discard):action>": questions.confirm_dead,
    "/workers": pages.workers,
    "/schedules": pages.schedules,
    "/topics": pages.topics,
    "/audit": pages.audit,
}
_ACTIONS: dict[str, Callable[..., notices.Outcome]] = {
    "/<any(pause, resume):action>": actions.switch,
    "/<any(redrive, discard):action>": actions.resolve,
    "/cancel": actions.cancel,
    "/cancel-matching": actions.cancel_matching,
    "/erase": actions.erase,
    "/delete-queue": actions.delete_queue,
    "/signal": actions.signal,
    "/schedules/<any(pause, resume):action>": actions.switch_schedule,
    "/schedules/run": actions.run_schedule,
    "/topics/<any(subscribe, unsubscribe):action>": actions.subscription,
}
# These have a form, which is shown again with whatever was wrong in it.
_SEARCHES = (pages.jobs, pages.dead, pages.schedules, pages.audit, questions.confirm_erase)
_routes = Map(
    [Rule(path, endpoint=page, methods=["GET"]) for path, page in _PAGES.items()]
    + [Rule(path, endpoint=action, methods=["GET", "POST"]) for path, action in _ACTIONS.items()],
    merge_slashes=False,
).bind("")


class Dashboard:
    def __init__(self, pool: Callable[[], Pool], read_only: bool = False) -> None:
        """`pool` is asked at each request, since a framework's database may change."""
        self._pool = pool
        self._read_only = read_only
        self._cache = Cache()

    def respond(self, request: Request, path: str, actor: str, read_only: bool = False) -> Response:
        """`path` is the end of the request's path, past the mount point and its slash."""
        if path in ASSETS:
            return _secured(asset(request, path))
        context = self._context(request, path, actor)
        try:
            return _secured(_dispatch(context, self._read_only or read_only))
        except HTTPException as error:
            if isinstance(error.response, Response):
                return _secured(error.response)
            response = _error(context, error.code or 500, error.description or "")
            response.allow.update(getattr(error, "valid_methods", None) or ())
            return response
        except InvalidInput as error:
            return _error(context, 400, str(error))
        except IIIError as error:
            locked = sqlstate_of(error) == LOCK_TIMEOUT
            words = "another session, such as a migration, has locked the queue's tables"
            return _error(context, 503, words if locked else str(error))

    def unavailable(self, request: Request, path: str, message: str) -> Response:
        """The page for an outage that the host met. It reloads itself when that is over."""
        return _error(self._context(request, path, ""), 503, message)

    def _context(self, request: Request, path: str, actor: str) -> RequestContext:
        root = quote(request.root_path + request.path.removesuffix(path))
        return RequestContext(request, root, path, actor, self._pool, self._cache)


def _dispatch(context: RequestContext, read_only: bool) -> Response:
    view, arguments = _routes.match(f"/{context.path}", context.request.method)
    acting = context.request.method == "POST"
    if acting:
        csrf.check(context.request)
    elif view in _ACTIONS.values():
        # A login page sends the user here if their session had ended when they pressed a button.
        return redirect(context.back(done="interrupted"), 303)
    # This is quick on any database that works, so it finds out early when one does not.
    basics = Reports(TimeLimited(context.pool, PROMPT_SECONDS)).basics()
    basics["writable"] &= not read_only
    if not acting:
        return _page(context, view, arguments, basics)
    if not basics["writable"]:
        raise Forbidden("This dashboard is read-only.")
    try:
        outcome = view(context, **arguments)
    except DatabaseUnavailable as error:
        raise IIIError(f"{error}. The action may have been done: see the audit log") from error
    return redirect(context.back(**outcome._asdict()), 303)


def _page(
    context: RequestContext,
    view: Callable[..., pages.Context],
    arguments: Any,
    basics: dict[str, Any],
) -> Response:
    token = csrf.token(context.request)
    shared = {"basics": basics, "csrf": token, "notice": notices.asked_for(context)}
    try:
        values, status = view(context, **arguments), 200
    except InvalidInput as error:
        if view not in _SEARCHES:
            raise
        values, status = {"mistake": notices.sentence(str(error))}, 400
    response = render(context, view.__name__, values | shared, status)
    csrf.remember(response, context.request, token, context.root)
    return response


def _error(context: RequestContext, status: int, message: str) -> Response:
    back = context.root
    with suppress(InvalidInput):
        back = context.back()
    values = {"status": status, "message": notices.sentence(message), "back": back}
    return _secured(render(context, "error", values, status))


def _secured(response: Response) -> Response:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
