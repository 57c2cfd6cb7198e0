"""The dashboard in a Django project, for staff: `path("iii/", include(THIS_MODULE))`."""

from __future__ import annotations

from io import BytesIO

import werkzeug
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, path, reverse
from django.views.decorators.csrf import csrf_exempt

from iii_pgqueue.contrib.django import iii
from iii_pgqueue.dashboard.app import Dashboard

_dashboard = Dashboard(lambda: iii.internals.router.pool)


@csrf_exempt  # the dashboard checks a token of its own
def dashboard(request: HttpRequest, rest: str = "") -> HttpResponse:
    user = request.user
    if not user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _admin_login())
    if not (user.is_active and getattr(user, "is_staff", False)):
        raise PermissionDenied
    answer = _dashboard.respond(_translated(request), rest, user.get_username())
    cookie = answer.headers.pop("Set-Cookie", "")
    status, headers = answer.status_code, dict(answer.headers)
    response: HttpResponse
    if answer.location:
        response = HttpResponseRedirect(answer.location, status=status, headers=headers)
    else:
        response = HttpResponse(answer.data, status=status, headers=headers)
    response.cookies.load(cookie)
    return response


def _admin_login() -> str | None:
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None  # LOGIN_URL, then


def _translated(request: HttpRequest) -> werkzeug.Request:
    """Under ASGI there is no WSGI environment, and middleware may have read the body."""
    body = request.POST.urlencode().encode()
    return werkzeug.Request(
        {
            **request.META,
            "HTTP_HOST": request.get_host(),
            "SCRIPT_NAME": "",
            "PATH_INFO": request.path.encode().decode("latin-1"),
            "CONTENT_TYPE": "application/x-www-form-urlencoded",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
            "wsgi.url_scheme": request.scheme,
        }
    )


app_name = "iii"
urlpatterns = [path("", dashboard, name="dashboard"), path("<path:rest>", dashboard)]
