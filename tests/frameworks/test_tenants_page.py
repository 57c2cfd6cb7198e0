"""The multi-tenant application of docs/tenants.md."""

import sys

from framework_support import MANAGE, run, use_own_database
from test_framework_docs import write_blocks

from support import Database, doc_blocks

FILES = {
    "manage.py": """
import os, sys
from django.core.management import execute_from_command_line
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
execute_from_command_line(sys.argv)""",
    "settings.py": """
import os
from psycopg.conninfo import conninfo_to_dict
url = conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": url.pop("dbname"),
                         "OPTIONS": url}}
INSTALLED_APPS, MIDDLEWARE, ALLOWED_HOSTS = [], [], [".example.com"]
SECRET_KEY, ROOT_URLCONF, DEFAULT_AUTO_FIELD = "x", "urls", "django.db.models.BigAutoField"
""",
    "urls.py": """
from django.urls import path
from crm.views import set_sync_time
urlpatterns = [path("", set_sync_time)]""",
    "crm/__init__.py": "",
    "crm/models.py": """
from django.db import models
class Contact(models.Model):
    tenant, email = models.TextField(), models.TextField()
    pushed = models.BooleanField(default=False)""",
    "crm/remote.py": """
from types import SimpleNamespace
def push(tenant, email):
    status = 429 if tenant == "busy" else 200
    return SimpleNamespace(status_code=status, headers={"Retry-After": "3600"})""",
}
VISITS = """
from django.core.management import call_command
from django.test import Client
from crm.models import Contact
from iii_pgqueue.contrib.django import iii

call_command("migrate", run_syncdb=True)
for tenant in ("acme", "busy", "globex"):
    Contact.objects.bulk_create(Contact(tenant=tenant, email=n) for n in range(4))
    visitor = Client(headers={"host": f"{tenant}.example.com"})
    assert visitor.post("/", {"cron": "never", "zone": "UTC"}).status_code == 400
    assert visitor.post("/", {"cron": "0 0 29 2 *", "zone": "Europe/Oslo"}).status_code == 204
    iii.schedules.run_now(f"sync/{tenant}")
"""


def test_tenants_page(project, empty_database_url):
    db = Database(empty_database_url)
    use_own_database(project, db.url)
    (project.folder / "crm").mkdir()
    for name, text in FILES.items():
        (project.folder / name).write_text(text)
    write_blocks(project, "tenants.md")
    run(project, sys.executable, "manage.py", "shell", "-c", VISITS)
    run(project, *MANAGE, "iii", "worker", "--burst")

    pushed = "select tenant, count(*) from crm_contact where pushed group by 1 order by 1"
    assert db.rows(pushed) == [("acme", 4), ("globex", 4)]
    ((group, jobs, running, _, limited_by),) = db.rows(*doc_blocks("tenants.md", "sql"))
    assert (group, jobs, running, limited_by) == ("busy", 4, 0, "snooze")
