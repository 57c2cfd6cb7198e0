import os

from psycopg.conninfo import conninfo_to_dict

_options = conninfo_to_dict(os.environ["III_DATABASE_URL"])

SECRET_KEY = "benchmark"
INSTALLED_APPS = ["iii_pgqueue.contrib.django", "shop"]
III = {"CONFIG": os.environ["III_CONFIG"]}
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _options.pop("dbname"),
        "USER": _options.pop("user", ""),
        "PASSWORD": _options.pop("password", ""),
        "HOST": _options.pop("host", ""),
        "PORT": _options.pop("port", ""),
        "OPTIONS": _options,
        "CONN_MAX_AGE": None,  # Or the benchmark would time connecting.
    }
}
