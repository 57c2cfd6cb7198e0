import json
import os

import django
from psycopg.conninfo import conninfo_to_dict

_database = conninfo_to_dict(os.environ["DATABASE_URL"])

SECRET_KEY = "test"
INSTALLED_APPS = ["iii_pgqueue.contrib.django", "store"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.pop("dbname"),
        "OPTIONS": _database | json.loads(os.environ.get("OPTIONS", "{}")),
        "TIME_ZONE": "Asia/Tokyo",
    }
}
III = {
    "CONFIG": {
        "queue_configs": {
            "once": {"max_retries": 1, "concurrency": 40},
            "fifo": {"type": "fifo", "message_group_field": "account"},
        }
    }
}
if django.VERSION >= (6,):
    TASKS = {"default": {"BACKEND": "iii_pgqueue.contrib.django.TaskBackend"}}
globals().update(json.loads(os.environ.get("SETTINGS", "{}")))
