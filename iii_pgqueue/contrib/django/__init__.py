"""The Django app. `iii` is the project's client, and `TaskBackend` serves `django.tasks`."""

from __future__ import annotations

from typing import Any

from iii_pgqueue.client.client import register_worker
from iii_pgqueue.contrib.django.integration import DjangoIntegration

__all__ = ["iii"]

iii = register_worker()
iii.internals.registry.integration = DjangoIntegration()


def __getattr__(name: str) -> Any:
    if name != "TaskBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Late, because `django.tasks` came with Django 6.
    from iii_pgqueue.contrib.django.task_backend import TaskBackend

    return TaskBackend
