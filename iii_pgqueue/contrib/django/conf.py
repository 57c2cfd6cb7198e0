"""The `III` setting, and the system checks that guard it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core import checks
from django.db import DEFAULT_DB_ALIAS, connections
from psycopg import IsolationLevel

from iii_pgqueue.config import ConfigSource, find_file, load_config
from iii_pgqueue.contrib import with_command
from iii_pgqueue.errors import ConfigError

_KEYS = ("DATABASE", "CONFIG")


def _setting() -> Mapping[str, Any]:
    value = getattr(settings, "III", {})
    return value if isinstance(value, Mapping) else {}  # a check names the mistake


def alias() -> str:
    """The entry of `DATABASES` that holds the jobs."""
    return str(_setting().get("DATABASE", DEFAULT_DB_ALIAS))


def config() -> ConfigSource:
    source: ConfigSource = _setting().get("CONFIG")
    if source is None and not os.environ.get("III_CONFIG") and hasattr(settings, "BASE_DIR"):
        # `manage.py` may be run from any folder.
        return find_file(Path(getattr(settings, "BASE_DIR")))  # noqa: B009
    return source


def translate(advice: str) -> str:
    """Advice in the commands and settings that a Django project has."""
    if "iii-pg " not in advice:
        return advice
    if (source := config()) is not None:
        mapping = isinstance(source, Mapping)
        place = 'III["CONFIG"] in the settings' if mapping else str(source)
        advice = advice.replace("add it to iii-config.yaml", f"add it to {place}")
        advice = advice.replace("applies the file", f"applies {place}")
    advice = re.sub(r"iii-pg migrate(?! -)", "manage.py migrate", advice)
    return with_command(advice, "manage.py iii")


def check(**_: object) -> list[checks.CheckMessage]:
    return list(_problems())


def _problems() -> Iterator[checks.CheckMessage]:
    value = getattr(settings, "III", {})
    if not isinstance(value, Mapping):
        yield checks.Error("III must be a dict, with DATABASE or CONFIG in it.", id="iii.E001")
    for key in _setting():
        if key not in _KEYS:
            message = f"III has the unknown key {key!r}."
            yield checks.Error(message, hint="Its keys are DATABASE and CONFIG.", id="iii.E001")
    try:
        load_config(config())
    except ConfigError as error:
        yield checks.Error(str(error), id="iii.E002")

    if alias() not in connections:
        yield checks.Error(f"III['DATABASE'] is {alias()!r}, not in DATABASES.", id="iii.E003")
        return
    connection = connections[alias()]
    level = connection.settings_dict["OPTIONS"].get("isolation_level")
    if connection.vendor != "postgresql":
        yield checks.Error(
            f"Jobs need PostgreSQL, but the database {alias()!r} is {connection.display_name}.",
            hint="Name a PostgreSQL database in III['DATABASE'].",
            id="iii.E004",
        )
    elif level in (IsolationLevel.REPEATABLE_READ, IsolationLevel.SERIALIZABLE):
        yield checks.Warning(
            "A job's transaction is READ COMMITTED, whatever the database's isolation_level.",
            hint="Register a handler that needs the stricter level with atomic=False.",
            id="iii.W001",
        )
