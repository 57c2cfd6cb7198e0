"""The dashboard in a Django project: `path("iii/", include(THIS_MODULE))`."""

from __future__ import annotations

import logging
from io import BytesIO

import werkzeug
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseNotModified, HttpResponseRedirect
from django.urls import NoReverseMatch, path, reverse
from django.utils.encoding import iri_to_uri
from django.views.decorators.csrf import csrf_exempt

from iii_pgqueue.contrib.django import conf, iii
from iii_pgqueue.dashboard.app import Dashboard
from iii_pgqueue.dashboard.rendering import ASSETS

log = logging.getLogger("iii_pgqueue.dashboard")

_dashboard = Dashboard(lambda: iii.internals.router.pool)


@csrf_exempt  # the dashboard checks a token of its own
@transaction.non_atomic_requests(conf.alias())  # or an outage fails the request before this runs
def dashboard(request: HttpRequest, rest: str = "", read_only: bool = False) -> HttpResponse:
    ours = _to_werkzeug(request)
    if rest in ASSETS:  # they hold no data, and must load while the database is down
        return _to_django(_dashboard.respond(ours, rest, ""))
    try:
        user = request.user
        if not user.is_authenticated:
            return redirect_to_login(iri_to_uri(ours.full_path.removesuffix("?")), _admin_login())
        operates = user.has_perm("iii.operate_dashboard")  # type: ignore[attr-defined]
        views = operates or user.has_perm("iii.view_dashboard")  # type: ignore[attr-defined]
    except (OperationalError, InterfaceError) as error:
        # The visitor may be anyone, so only the log has the driver's message.
        log.warning("can't check who is visiting the dashboard: %s", error)
        message = "Django can't reach its database, so it can't check your login."
        return _to_django(_dashboard.unavailable(ours, rest, message))
    if not (user.is_active and views):
        raise PermissionDenied("The dashboard needs the permission iii.view_dashboard.")
    actor = str(user.get_username())
    return _to_django(_dashboard.respond(ours, rest, actor, read_only or not operates))


def _admin_login() -> str | None:
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None  # LOGIN_URL, then


def _to_werkzeug(request: HttpRequest) -> werkzeug.Request:
    """Under ASGI there is no WSGI environment, and middleware may have read the body."""
    body = request.POST.urlencode().encode()
    # Under ASGI, `request.path` lacks FORCE_SCRIPT_NAME, which `reverse` would put before a link.
    whole_path = request.META.get("SCRIPT_NAME", "").rstrip("/") + request.path_info
    return werkzeug.Request(
        {
            **request.META,
            "HTTP_HOST": request.get_host(),
            "SCRIPT_NAME": "",
            "PATH_INFO": whole_path.encode().decode("latin-1"),
            "CONTENT_TYPE": "application/x-www-form-urlencoded",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
            "wsgi.url_scheme": request.scheme,
        }
    )


def _to_django(answer: werkzeug.Response) -> HttpResponse:
    cookie = answer.headers.pop("Set-Cookie", "")
    status, headers = answer.status_code, dict(answer.headers)
    response: HttpResponse
    if status == HttpResponseNotModified.status_code:
        del headers["Content-Length"], headers["Content-Type"]
        response = HttpResponseNotModified(headers=headers)
    elif answer.location:
        response = HttpResponseRedirect(
            answer.location, content=answer.data, status=status, headers=headers
        )
    else:
        response = HttpResponse(answer.data, status=status, headers=headers)
    response.cookies.load(cookie)
    return response


app_name = "iii"
urlpatterns = [path("", dashboard, name="dashboard"), path("<path:rest>", dashboard)]
