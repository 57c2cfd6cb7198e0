"""django-tenants keeps the tenant on the connection object, which must not outlive an attempt."""

from framework_support import HERE, MANAGE, copy_into, run, use_own_database

SETTINGS = """
INSTALLED_APPS = SHARED_APPS = ["django.contrib.contenttypes", "iii_pgqueue.contrib.django", "crm"]
TENANT_APPS, TENANT_MODEL, TENANT_DOMAIN_MODEL = ["crm"], "crm.Client", "crm.Domain"
TENANT_LIMIT_SET_CALLS = True
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
DATABASES["other"] = dict(DATABASES["default"])
III = {"CONFIG": {"queue_configs": {"default": {"concurrency": 1, "max_retries": 1}}}}
TASKS = {}
"""
TASKS = """
from contextlib import nullcontext, suppress

from asgiref.sync import sync_to_async
from django.db import connections, transaction
from django_tenants.utils import schema_context

from iii_pgqueue import current_job
from iii_pgqueue.contrib.django import iii


@iii.around_job
def tenant(job):
    with schema_context("acme") if job.metadata else nullcontext():
        yield


def note(text, alias="default"):
    connections[alias].cursor().execute("insert into note values (%s)", [text])


def choose(job, alias="default"):
    if job["set"]:
        connections[alias].set_schema("acme")
    note(job["text"], alias)


iii.function("atomic")(choose)
iii.function("not atomic", atomic=False)(lambda job: choose(job))
iii.function("other")(lambda job: choose(job, "other"))


@iii.function("async")
async def choose_async(job):
    if job["set"]:
        connections["default"].set_schema("acme")
    await sync_to_async(note)(job["text"])


@iii.function("steps")
def steps(job):
    if job["set"]:
        connections["default"].set_schema("acme")
    with suppress(ZeroDivisionError):
        current_job().once("fails", lambda: (note("undone"), 1 / 0))
    current_job().once("commits", lambda: transaction.on_commit(lambda: note(job["text"])))


@iii.function("callback")
def callback(job):
    if job["set"]:
        connections["default"].set_schema("acme")
    transaction.on_commit(lambda: note(job["text"]))
"""
DRAIN = (
    "from iii_pgqueue.contrib.django import iii; from iii_pgqueue.testing import drain; drain(iii)"
)


def test_each_job_has_the_tenant_that_it_or_a_hook_chose(project, db, iii):
    copy_into(project, HERE / "django_project")
    use_own_database(project, db.url)
    with (project.folder / "settings.py").open("a") as settings:
        settings.write(SETTINGS)
    (project.folder / "crm").mkdir()
    # In tasks.py, and with no backend for django.tasks.
    (project.folder / "crm/tasks.py").write_text(TASKS)
    db.rows("create schema acme; create table acme.note (t text); create table note (t text)")
    kinds = ["atomic", "not atomic", "async", "steps", "other", "callback"]

    for command in (["iii", "worker", "--burst"], ["shell", "-c", DRAIN]):
        db.rows("truncate acme.note, public.note")
        for kind in kinds:
            for text, chosen in (("acme", True), ("public", False), ("hook", False)):
                metadata = {"tenant": "acme"} if text == "hook" else {}
                payload = {"set": chosen, "text": f"{kind} {text}"}
                if text != "hook" or kind not in ("other", "callback"):
                    iii.enqueue(kind, payload, queue="default", metadata=metadata)
        output = run(project, *MANAGE, *command)
        hooked = [f"{kind} hook" for kind in kinds[:4]]
        assert sorted(db.column("select t from public.note")) == sorted(
            f"{kind} public" for kind in kinds
        ), output
        assert sorted(db.column("select t from acme.note")) == sorted(
            [f"{kind} acme" for kind in kinds] + hooked
        )
