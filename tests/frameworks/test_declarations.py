"""Schedules and subscriptions that a Django or Flask application declares."""

import sys
import textwrap

import pytest
from flask import Flask
from framework_support import HERE, MANAGE, copy_into, run, use_own_database

from iii_pgqueue.contrib.flask import init_app

DJANGO_VIEWS = """
    import asyncio, os, warnings
    import django
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    django.setup()
    from django.conf import settings
    from django.db import transaction
    from django.http import HttpResponse
    from django.test import AsyncClient, Client
    from django.urls import path
    from iii_pgqueue.contrib.django import iii
    from store.jobs import heard

    def plain(request):
        iii.schedule("plain", "@daily", heard)
        return HttpResponse()

    async def later(_):
        iii.schedule("async", "@daily", heard)
        return HttpResponse()

    def stores(request, name):
        with transaction.atomic():
            iii.schedules.put(name, "@daily", heard.bind(1))
            iii.publish("orders", name)
            transaction.set_rollback(name == "undone")
        return HttpResponse()

    urlpatterns = [path("plain", plain), path("async", later), path("store/<name>", stores)]
    settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = __name__, ["*"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iii.schedule("at import", "@daily", heard)
        for url in "/plain", "/store/kept", "/store/undone":
            Client().get(url)
        asyncio.run(AsyncClient().get("/async"))
    print([str(each.message).split("'")[1] for each in caught if "put" in str(each.message)])
"""


def test_django_stores_subscriptions_on_migrate_and_warns_in_a_request(project, db):
    copy_into(project, HERE / "django_project")
    use_own_database(project, db.url)
    with (project.folder / "store" / "jobs.py").open("a") as jobs:
        jobs.write('\nheard = iii.function("heard")(str)\niii.subscribe("orders", heard)\n')
    assert '"heard" of topic "orders" was added' in run(project, *MANAGE, "migrate")
    assert db.column("select function_id from iii.subscriptions") == ["heard"]

    output = run(project, sys.executable, "-c", textwrap.dedent(DJANGO_VIEWS))
    assert output.splitlines()[-1] == "['plain', 'async']"
    assert db.column("select name from iii.schedules") == ["kept"]
    assert db.column("select payload from iii.job_status") == ["kept"]


@pytest.mark.filterwarnings("error")
def test_flask_warns_only_in_a_request(iii):
    app = Flask(__name__)
    init_app(iii, app)
    with app.app_context():
        iii.schedule("at start", "@daily", "f")
    with (
        app.test_request_context(),
        pytest.warns(RuntimeWarning, match="iii.schedules.put") as seen,
    ):
        iii.schedule("in a view", "@daily", "f")
    assert seen[0].filename == __file__
