"""Real hosts for the dashboard: a Django and a Flask project, their servers, and nginx with TLS."""

import os
import shutil
import socket
import ssl
import sys

import httpx
import pytest
import trustme
from psycopg.conninfo import conninfo_to_dict

from support import doc_blocks, eventually

IN_DJANGO, IN_FLASK = doc_blocks("dashboard.md", "python")
(LOCATION,) = doc_blocks("dashboard.md", "nginx")

DJANGO = {
    "settings.py": """
SECRET_KEY = "test"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "urls"
DATABASES = {"default": DATABASE | {"ATOMIC_REQUESTS": True}}
INSTALLED_APPS = [
    "django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions",
    "iii_pgqueue.contrib.django", "people",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
AUTH_USER_MODEL = "people.Employee"
MIGRATION_MODULES = {"auth": None, "contenttypes": None}
LOGIN_URL = "login"
FORCE_SCRIPT_NAME = "/ops"
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
""",
    "people/models.py": """
from django.contrib.auth.models import AbstractBaseUser, PermissionsMixin
from django.db import models

class Employee(AbstractBaseUser, PermissionsMixin):
    number = models.IntegerField(primary_key=True)
    is_staff = models.BooleanField(default=True)
    USERNAME_FIELD = "number"
""",
    "urls.py": IN_DJANGO
    + """
from django.contrib import auth
from django.shortcuts import redirect

def login(request):
    auth.login(request, auth.get_user_model().objects.get(pk=request.GET["user"]))
    return redirect(request.GET.get("next", "iii:dashboard"))

urlpatterns += [
    path("login", login, name="login"),
    path("ro/", include("iii_pgqueue.dashboard.django", namespace="ro"), {"read_only": True}),
]
""",
    "web.py": """
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

wsgi, asgi = get_wsgi_application(), get_asgi_application()
""",
    "prepare.py": """
import io, web
from django.contrib.auth.models import Permission
from django.core.management import call_command
from people.models import Employee

call_command("migrate", run_syncdb=True, verbosity=0)
for number, codenames in {1: [], 2: ["view_dashboard"], 7: ["operate_dashboard"]}.items():
    allowed = Permission.objects.filter(content_type__app_label="iii", codename__in=codenames)
    Employee.objects.create(number=number).user_permissions.set(allowed)
Employee.objects.create(number=9, is_superuser=True)
# The permissions' model has no table, which must trouble no command.
call_command("dumpdata", "--all", stdout=io.StringIO())
call_command("makemigrations", "--check", verbosity=0)
call_command("check", fail_level="WARNING")
""",
}
FLASK = {
    "web.py": """
from flask import Flask, redirect, request, url_for
from flask_wtf import CSRFProtect
from uvicorn.middleware.wsgi import WSGIMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from iii_pgqueue import register_worker
from iii_pgqueue.contrib.flask import init_app

app = Flask(__name__)
app.secret_key = "test"
init_app(register_worker(), app)
"""
    + IN_FLASK
    + """
mount(app, authorize=operator, url_prefix="/ro", read_only=True)
CSRFProtect(app)

@app.get("/login")
def login():
    session.update(user=int(request.args["user"]), is_admin=True)
    return redirect(request.args.get("next") or url_for("iii_dashboard"))

wsgi = ProxyFix(app, x_proto=1, x_prefix=1)
asgi = WSGIMiddleware(wsgi)
"""
}
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.pem;
        {location}
    }}
}}
"""


def write_django(project, url):
    address = conninfo_to_dict(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": address.pop("dbname"),
        **{key.upper(): address.pop(key) for key in ("host", "port", "user")},
    }
    write(project, DJANGO | {"settings.py": f"DATABASE = {database!r}\n{DJANGO['settings.py']}"})
    project.env["DJANGO_SETTINGS_MODULE"] = "settings"


def write(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(text)


def serve(project, server, port, *options):
    arguments = {
        "gunicorn": ["web:wsgi", "--bind", f"127.0.0.1:{port}", "--threads", "2"],
        "uvicorn": ["web:asgi", "--port", str(port), "--lifespan", "off"],
    }[server]
    return until_listening(
        project.spawn([sys.executable, "-m", server, *arguments, *options]), port
    )


def behind_nginx(project, upstream, port):
    """A client of nginx, which is set up as the docs say. It trusts only that server."""
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if nginx is None:
        pytest.skip("needs nginx")
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(project.folder / "server.pem")
    location = LOCATION.replace(":8000/", f":{upstream}/")
    (project.folder / "nginx.conf").write_text(NGINX.format(port=port, location=location))
    command = [nginx, "-p", f"{project.folder}/", "-c", "nginx.conf", "-e", "stderr"]
    until_listening(project.spawn(command), port)
    origin = f"https://127.0.0.1:{port}"
    return httpx.Client(
        base_url=origin, headers={"Origin": origin}, verify=trust, trust_env=False, timeout=30
    )


def until_listening(process, port):
    def listens():
        assert process.poll() is None, process.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens)
    return process


def on_the_wire(port, request_line, headers, body=""):
    """The status, the headers and every byte after them, which a client library would tidy up."""
    sent = {"Host": "127.0.0.1", "Connection": "close", "Content-Length": len(body), **headers}
    lines = [f"{request_line} HTTP/1.1", *(f"{name}: {value}" for name, value in sent.items())]
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall("\r\n".join([*lines, "", body]).encode())
        head, _, rest = connection.makefile("rb").read().partition(b"\r\n\r\n")
    status, *fields = head.decode().split("\r\n")
    pairs = [(name.lower(), value) for name, value in (each.split(": ", 1) for each in fields)]
    assert len(dict(pairs)) == len(pairs), pairs
    return int(status.split()[1]), dict(pairs), rest
