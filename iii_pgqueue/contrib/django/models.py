"""The dashboard's permissions. Django also sends migration signals only to an app with models."""

from __future__ import annotations

from django.db import models


class _NoRows(models.Manager["Dashboard"]):
    def get_queryset(self) -> models.QuerySet[Dashboard]:
        """There is no table, yet `dumpdata` reads every model."""
        return super().get_queryset().none()


class Dashboard(models.Model):
    """Django's permissions must belong to a model. This one has no table and no migration."""

    id = models.AutoField(primary_key=True)
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ()
        permissions = (
            ("view_dashboard", "Can see jobs and their payloads in the dashboard"),
            ("operate_dashboard", "Can see jobs and act on them in the dashboard"),
        )
