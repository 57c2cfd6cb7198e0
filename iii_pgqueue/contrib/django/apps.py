"""Start-up: finds the handlers, and installs the schema during `manage.py migrate`."""

from __future__ import annotations

import sys
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.management import CommandError
from django.core.signals import setting_changed
from django.db import connections, transaction
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string

from iii_pgqueue.config import load_config
from iii_pgqueue.contrib.django import conf, iii
from iii_pgqueue.errors import IIIError


class IIIConfig(AppConfig):
    name = "iii_pgqueue.contrib.django"
    label = "iii"
    verbose_name = "Job queue"

    def ready(self) -> None:
        _configure(setting="III")
        setting_changed.connect(_configure)
        checks.register(conf.check, "iii")
        # Before the project's migrations, which may enqueue or create triggers that do.
        pre_migrate.connect(_install, sender=self)
        post_migrate.connect(_reset_between_tests, sender=self)
        if conf.alias() in connections:
            _close_with(connections[conf.alias()])
        autodiscover_modules("jobs")
        if _serves_tasks():
            from iii_pgqueue.contrib.django.task_backend import discover

            discover()


def _configure(setting: str, **_: object) -> None:
    if setting == "III":
        iii._router.config = conf.config()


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
    from iii_pgqueue.admin.migrate import upgrade_with_cursor

    connection = connections[using]
    if using != conf.alias() or connection.vendor != "postgresql":
        return
    outermost = not connection.in_atomic_block
    try:
        with transaction.atomic(using), connection.connection.cursor() as cursor:
            if outermost:
                cursor.execute("set transaction isolation level read committed")
            report = upgrade_with_cursor(cursor, load_config(conf.config()))
    except IIIError as error:
        raise CommandError(str(error)) from error
    if report.changed and verbosity:
        print("Updated the job queue's schema and queues.", file=options.get("stdout"))


def _reset_between_tests(using: str, **options: Any) -> None:
    """A `TransactionTestCase` ends with a flush, which knows only of models' tables."""
    # Scripts send this signal too, so nothing is deleted unless Django's test runner is at work.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    flushed = "plan" not in options and hasattr(state, "saved_data")
    if flushed and using == conf.alias() and connections[using].vendor == "postgresql":
        from iii_pgqueue.testing import reset

        reset(iii, connection=connections[using])


def _close_with(connection: Any) -> None:
    """Django closes its pool to drop a test database, which our idle connections would prevent."""
    if close_pool := getattr(connection, "close_pool", None):

        def close_both() -> None:
            iii._router.close()
            close_pool()

        connection.close_pool = close_both
