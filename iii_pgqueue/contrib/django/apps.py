"""Start-up: finds the handlers, and installs the schema during `manage.py migrate`."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.core.management import CommandError
from django.core.signals import setting_changed
from django.db import connections, transaction
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string, module_has_submodule

from iii_pgqueue.config import load_config
from iii_pgqueue.contrib import translate_advice
from iii_pgqueue.contrib.django import conf, iii
from iii_pgqueue.db import topics
from iii_pgqueue.errors import IIIError, NewerSchema, SchemaError
from iii_pgqueue.sync_async import run

log = logging.getLogger("iii_pgqueue.worker")


class IIIConfig(AppConfig):
    name = "iii_pgqueue.contrib.django"
    label = "iii"
    verbose_name = "Job queue"

    def ready(self) -> None:
        _configure(setting="III")
        setting_changed.connect(_configure)
        translate_advice(conf.translate)
        checks.register(conf.check, "iii")
        # Before the project's migrations, which may enqueue or create triggers that do.
        pre_migrate.connect(_install, sender=self)
        if conf.alias() in connections and connections[conf.alias()].vendor == "postgresql":
            _follow(connections[conf.alias()])
        autodiscover_modules("jobs")
        iii.internals.load_handlers = _load_tasks_modules
        if _serves_tasks():
            from iii_pgqueue.contrib.django.task_backend import discover

            discover()


def _configure(setting: str, **_: object) -> None:
    if setting == "III":
        iii.internals.router.config = conf.config()


@cache
def _load_tasks_modules() -> None:
    """Not at start-up, since a module that is meant for another queue may query on import."""
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            try:
                import_module(f"{app.name}.tasks")
            except ModuleNotFoundError as error:
                # As in a reusable app that is written for a queue that this project lacks.
                log.warning("%s.tasks is not loaded: %s", app.name, error)


def _serves_tasks() -> bool:
    paths = [each.get("BACKEND", "") for each in getattr(settings, "TASKS", {}).values()]
    for path in paths:
        try:
            kinds = import_string(path).__mro__
        except ImportError:  # Django reports it
            continue
        if any(kind.__module__.startswith(IIIConfig.name) for kind in kinds):
            return True
    return False


def _install(using: str, verbosity: int = 1, **options: Any) -> None:
    from iii_pgqueue.db.migrate import upgrade_with_cursor

    connection = connections[using]
    if using != conf.alias() or connection.vendor != "postgresql":
        return
    outermost = not connection.in_atomic_block
    try:
        with transaction.atomic(using), connection.connection.cursor() as cursor:
            if outermost:
                cursor.execute("set transaction isolation level read committed")
            report = upgrade_with_cursor(cursor, load_config(conf.config()))
            declared = iii.internals.registry.subscriptions()
            target = iii.internals.router.target(connection)
            subscriptions = run(topics.store(target, declared, apply=True))
    except NewerSchema as error:
        # An older release is being deployed again, and the project's own migrations must run.
        print(f"Left the job queue as it is: {error}", file=options.get("stdout"))
        return
    except IIIError as error:
        raise CommandError(str(error)) from error
    if report.changed and verbosity:
        print("Updated the job queue's schema and queues.", file=options.get("stdout"))
    for difference in subscriptions if verbosity else ():
        print(f"The {difference}.", file=options.get("stdout"))


def _follow(connection: Any) -> None:
    """Take part in two steps of the test runner's for which Django sends no signal."""
    flush, close_pool = connection.ops.execute_sql_flush, connection.close_pool

    def flush_jobs_too(statements: list[str]) -> None:
        """Django flushes only the tables of models, as after each `TransactionTestCase` test."""
        from iii_pgqueue.testing import reset

        flush(statements)
        with suppress(SchemaError):
            reset(iii, connection=connection)

    def close_ours_too() -> None:
        """An idle connection would keep the test database from being dropped."""
        iii.internals.router.close()
        close_pool()

    connection.ops.execute_sql_flush, connection.close_pool = flush_jobs_too, close_ours_too
