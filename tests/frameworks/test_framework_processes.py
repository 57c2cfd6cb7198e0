"""Under Django and Flask, the application is set up before the worker command begins."""

import sys

import pytest
from framework_support import FLASK, HERE, MANAGE, run

from support import eventually

# Each part has a thread of its own, and sends what it still holds when the process exits.
SET_UP = """
import atexit, logging.handlers, os, queue, time
import sentry_sdk
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

class Batching(sentry_sdk.transport.Transport):
    held = []
    def capture_envelope(self, envelope):
        self.held += filter(None, [envelope.get_event()])
    def flush(self, timeout, callback=None):
        while self.held:
            print("EVENT", self.held.pop().get("contexts", {}).get("job", {}).get("id"))

sentry_sdk.init(transport=Batching(), auto_enabling_integrations=False)
provider = TracerProvider()
exporter = ConsoleSpanExporter(formatter=lambda span: f"SPAN {span.name}\\n")
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
trace.set_tracer_provider(provider)

if "QUEUED" in os.environ:
    records = queue.Queue()
    listener = logging.handlers.QueueListener(records, logging.FileHandler("queued.log"))
    listener.start()
    atexit.register(listener.stop)
    logging.getLogger().addHandler(logging.handlers.QueueHandler(records))
"""
JOBS = """
import logging, os
from iii_pgqueue import current_job
from iii_pgqueue.contrib import otel, sentry

otel.instrument(iii)
sentry.instrument(iii)

@iii.lifespan
def resources():
    yield "VERSION-1"

@iii.function("boom")
def boom(_):
    logging.getLogger("shop").warning("APP-" + "LINE")
    raise ValueError(os.getpid())

iii.register_function("version", lambda _: current_job().resources)
"""
DJANGO = """
from psycopg.conninfo import conninfo_to_dict
options = conninfo_to_dict(os.environ["III_DATABASE_URL"])
SECRET_KEY, INSTALLED_APPS = "test", ["iii_pgqueue.contrib.django", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql",
                         "NAME": options.pop("dbname"), "OPTIONS": options}}
LOGGING = {"version": 1, "handlers": {"console": {"class": "logging.StreamHandler"}},
           "loggers": {"shop": {"handlers": ["console"]}}}
"""
FLASK_APP = """
from flask import Flask
from iii_pgqueue import register_worker
from iii_pgqueue.contrib.flask import init_app
app, iii = Flask("app"), register_worker()
init_app(iii, app)
"""


def django(project, set_up):
    (project.folder / "shop").mkdir()
    (project.folder / "manage.py").write_text((HERE / "django_project/manage.py").read_text())
    (project.folder / "settings.py").write_text(set_up + DJANGO)
    jobs = project.folder / "shop" / "jobs.py"
    jobs.write_text("from iii_pgqueue.contrib.django import iii" + JOBS)
    return [*MANAGE, "iii", "worker"], jobs


def flask(project, set_up):
    (jobs := project.folder / "app.py").write_text(set_up + FLASK_APP + JOBS)
    return [*FLASK, "iii", "worker"], jobs


def enqueue(db, function):
    return db.value("select iii.enqueue('default', %s, '0')::text", function)


def assert_all_telemetry_arrived(output, receipts):
    events = [line.split()[1] for line in output.splitlines() if line.startswith("EVENT")]
    assert sorted(events) == sorted(receipts)
    assert output.count("SPAN process default") == len(receipts)


@pytest.mark.parametrize("framework", [django, flask])
def test_logs_spans_and_events_arrive_from_every_process(project, db, framework):
    db.declare(default={"max_retries": 1})
    command, _ = framework(project, SET_UP)
    receipts = [enqueue(db, "boom") for _ in range(5)]
    output = run(project, *command, "--burst", "--max-jobs=3", "--max-memory=2G", QUEUED="1")

    assert_all_telemetry_arrived(output, receipts)
    assert db.value("select count(distinct last_error) from iii.job_status") == 2
    lines = (project.folder / "queued.log").read_text().splitlines()
    for receipt in receipts:
        assert sum(receipt in line and "dead letters" in line for line in lines) == 1
        assert sum(receipt in line and "APP-LINE" in line for line in lines) == 1


def test_call_command_flushes_telemetry_and_leaves_the_callers_exit_hooks_alone(project, db):
    db.declare(default={"max_retries": 1})
    django(project, SET_UP)
    receipts = [enqueue(db, "boom") for _ in range(2)]
    script = """
import atexit, django
from django.core.management import call_command
django.setup()
atexit.register(print, "CALLER'S HOOK")
call_command("iii", "worker", "--burst")
print("RETURNED")
"""
    output = run(project, sys.executable, "-c", script, DJANGO_SETTINGS_MODULE="settings")
    assert_all_telemetry_arrived(output, receipts)
    counts = [output.count(text) for text in ("CALLER'S HOOK", "RETURNED", "APP-LINE")]
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("framework", "set_up"),
    [(django, "import os"), (flask, "from gevent import monkey; monkey.patch_all()")],
    ids=["django", "flask with gevent"],
)
def test_reload_runs_the_new_code(project, db, framework, set_up):
    def version():
        db.until(receipt := enqueue(db, "version"), "completed")
        return db.value("select result from iii.job_status where id = %s", receipt)

    command, jobs = framework(project, set_up)
    worker = project.spawn([*command, "--reload"])
    assert version() == "VERSION-1"
    jobs.write_text(jobs.read_text().replace("VERSION-1", "VERSION-2"))
    eventually(lambda: worker.log.read_text().count("is ready") == 2)
    assert version() == "VERSION-2"
    worker.terminate()
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.log.read_text()
