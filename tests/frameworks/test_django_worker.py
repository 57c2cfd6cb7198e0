"""Django handlers under `manage.py iii worker`. The handlers are in django_project/store."""

import json
import uuid
from contextlib import closing

import django
import pytest
from framework_support import HERE, MANAGE, Relay, copy_into, round_trips, run, use_own_database

from iii_pgqueue import register_worker
from support import Database, Project, eventually

needs_tasks = pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks came with Django 6")


class Site(Project):
    def __init__(self, folder, url):
        super().__init__(folder, url)
        copy_into(self, HERE / "django_project")
        use_own_database(self, url)
        self.db, self.iii = Database(url), register_worker(url)

    def manage(self, *arguments, **options):
        return run(self, *MANAGE, *arguments, **options)

    def work(self, *arguments, **env):
        return self.spawn([*MANAGE, "iii", "worker", *arguments], **env)

    def enqueue(self, function, *payloads):
        return self.iii.enqueue_many(function, payloads, queue="once")

    def finish(self, function, payload="a"):
        (receipt,) = self.enqueue(function, payload)
        self.db.until_drained()
        return self.iii.job(receipt)

    def names(self):
        return self.db.column("select name from store_item order by name")

    def close(self):
        super().close()
        self.iii.shutdown()


@pytest.fixture(scope="module")
def template(cluster, tmp_path_factory):
    """Made by a role that is no superuser, and owns nothing but its database."""
    Database(cluster.url).rows("create role shop login")
    cluster.create_database("django")
    Database(cluster.url).rows("alter database django owner to shop")
    url = cluster.url_for("django").replace("postgres@", "shop@")
    with closing(Site(tmp_path_factory.mktemp("django"), url)) as site:
        assert "Updated the job queue" in site.manage("migrate", "--run-syncdb")
    return "django"


@pytest.fixture(scope="module")
def working(cluster, template, tmp_path_factory):
    url = cluster.create_database(template=template)
    with closing(Site(tmp_path_factory.mktemp("django"), url)) as site:
        site.worker_log = site.work().log
        yield site


@pytest.fixture
def site(working):
    """One worker serves all these tests, as one serves many jobs."""
    working.db.rows("delete from store_item")
    return working


@pytest.fixture
def idle_site(cluster, template, tmp_path):
    with closing(Site(tmp_path, cluster.create_database(template=template))) as site:
        yield site


def test_the_time_zone_costs_no_round_trip(idle_site, cluster):
    site = idle_site
    sent = round_trips(cluster, site.db, site.work, lambda name: site.finish("create", name))
    begin, _insert, _query, _commit = sent
    assert "Asia/Tokyo" in begin


def test_orm_writes_commit_with_the_job(site):
    job = site.finish("create")
    finished = site.db.value("select xmin::text from iii._finished where id = %s", job.id)
    assert site.db.rows("select name, xmin::text from store_item") == [("a", finished)]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("create_then_fail", "ValueError"),
        ("swallow", "marked the job's transaction for rollback"),
        ("mark_for_rollback", "marked the job's transaction for rollback"),
        ("commit_raw", "may not commit"),
        ("dangle", "violates foreign key constraint"),
    ],
)
def test_a_failed_attempt_leaves_nothing(site, function, cause):
    job = site.finish(function)
    assert job.status == "dead" and cause in job.last_error
    assert site.names() == []
    assert not (site.folder / "a").exists()


def test_a_handler_that_never_queries_keeps_the_batched_path(site):
    assert site.finish("untouched").result is True
    assert site.names() == ["a"]


@pytest.mark.parametrize("kind", ["", "_async", "_not_atomic"])
def test_an_enqueue_is_rolled_back_with_an_inner_block(site, kind):
    site.finish(f"inner_blocks{kind}")
    assert site.names() == ["a before", "a kept"]


def test_on_commit_callbacks_run_after_the_commit_and_cannot_fail_the_job(site):
    (receipt,) = site.enqueue("callbacks", "a")
    eventually(lambda: site.names() == ["a completed", "a last"])
    assert site.db.outcomes(receipt) == ["completed"]
    assert "ZeroDivisionError" in site.worker_log.read_text()


def test_a_steps_rows_and_callbacks_commit_once_or_not_at_all(site):
    receipt = site.iii.enqueue("step_then_fail", "a", queue="default")
    assert site.finish("step_raises", "b").status == "completed"
    assert site.iii.wait(receipt) == "a step"
    assert site.names() == ["a attempt 2", "a callback", "a step", "b last"]


def test_settings_and_the_role_outlast_a_step(site):
    job = site.finish("step_keeps_settings", "acme")
    assert (job.last_error, job.result, site.names()) == (None, "acme shop", ["callback"])


def test_a_workflow(site):
    assert site.finish("three_days", 0).last_error is None
    assert site.names() == ["after", "before", "child", "enqueued on commit"]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("wait_after_a_write", "pending"),
        ("wait_after_on_commit", "pending"),
        ("wait_in_atomic", "atomic()"),
        ("wait_in_own_atomic", "atomic()"),
    ],
)
def test_a_mistake_at_a_wait_is_named(site, function, cause):
    job = site.finish(function)
    assert (job.status, site.names()) == ("dead", []) and cause in job.last_error


def test_a_write_after_a_wait_has_begun_does_not_run(site):
    (receipt,) = site.enqueue("write_in_finally", "a")
    site.db.until(receipt, "suspended")
    assert site.iii.cancel(receipt) and site.names() == []


@pytest.mark.parametrize("commits", [True, False])
def test_a_view_cancels_a_running_job_and_updates_its_row(site, commits):
    name = f"row {commits}"
    site.finish("create", name)
    (receipt,) = site.enqueue("update_and_hold", name)
    site.until(name)
    view = (
        "from store.jobs import *\n"
        "with transaction.atomic():\n"
        f"    assert iii.cancel('{receipt}', running=True)\n"
        "    Item.objects.update(details='by the view')\n"
        f"    transaction.set_rollback({not commits})\n"
    )
    site.manage("shell", "-c", view)
    site.mark(f"{name} go")
    site.db.until(receipt, "cancelled" if commits else "completed")
    writer = "by the view" if commits else "by the job"
    assert site.db.column("select details from store_item") == [writer]


def test_the_orm_and_the_jobs_connection_are_one(site):
    assert site.finish("both_ways").result == [True, {"a": [1]}, {"a": [1]}, "Asia/Tokyo"]


def test_a_connection_killed_between_jobs_is_replaced(site):
    killed = site.finish("create", "a").result
    assert site.db.value("select pg_terminate_backend(%s, 10000)", killed)
    job = site.finish("create", "b")
    assert (job.status, job.attempt) == ("completed", 1) and job.result != killed


def test_a_connection_lost_in_a_job_spends_no_attempt(site):
    job = site.finish("lose_connection", "lost")
    assert (site.db.outcomes(job.id), site.names()) == (["completed"], ["lost"])


def test_a_handler_that_is_not_atomic_commits_as_it_goes(site):
    assert site.finish("not_atomic").status == "dead"
    assert site.names() == ["a"]


def test_async_jobs_have_a_connection_each_and_leak_none(site):
    pids = {site.iii.wait(receipt, 30) for receipt in site.enqueue("meet", *"abcde")}
    assert len(pids) == 5
    eventually(lambda: not site.db.count("pg_stat_activity where pid = any (%s)", list(pids)))


def test_the_active_language_does_not_leak_into_the_next_job(site):
    assert [site.finish("speak", "de").result for _ in range(3)] == ["en-us"] * 3


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("hold", {}),
        ("hold_async", {}),
        ("hold_not_atomic", {"pool": {"min_size": 1, "max_size": 2, "timeout": 0.05}}),
    ],
)
def test_handlers_wait_for_a_connection_and_spend_no_attempt(idle_site, cluster, function, options):
    site, role = idle_site, f"role_{uuid.uuid4().hex}"
    site.db.rows(f"create role {role} login connection limit 12 in role shop")
    site.work(
        DATABASE_URL=site.db.url.replace("postgres@", f"{role}@"), OPTIONS=json.dumps(options)
    )
    site.finish("create", "warm")
    site.enqueue(function, *(f"held-{n}" for n in range(20)))

    refused = f'too many connections for role "{role}"'
    eventually(lambda: len(list(site.folder.glob("held-*"))) >= 2)
    eventually(lambda: options or refused in cluster.log_file.read_text())
    assert site.db.count("iii.job_status where status = 'running'") == 20
    site.mark("go")
    site.db.until_drained()
    assert site.db.column("select outcome from iii.attempts") == ["completed"] * 21


def test_djangos_own_connections_obey_max_connections(idle_site):
    site = idle_site
    site.work("--max-connections", "2")
    site.enqueue("hold_async", *(f"held-{n}" for n in range(5)))
    waiting = "select jsonb_array_length(jobs) from iii._troubles() where kind = 'pool'"
    eventually(lambda: site.db.column(waiting) == [3])
    assert len(list(site.folder.glob("held-*"))) == 2
    site.mark("go")
    site.db.until_drained()


def test_the_role_that_django_assumes_is_used(idle_site):
    site, role = idle_site, f"role_{uuid.uuid4().hex}"
    site.db.rows(f"create role {role} login noinherit in role shop")
    site.enqueue("create", "a")
    url = site.db.url.replace("postgres@", f"{role}@")
    site.manage("iii", "worker", "--burst", DATABASE_URL=url, OPTIONS='{"assume_role": "shop"}')
    assert site.names() == ["a"]


def test_an_enqueue_is_one_round_trip(idle_site):
    script = (
        "from store.jobs import *\n"
        "def pause(name):\n"
        "    Path(name).touch()\n"
        "    while Path(name).exists(): time.sleep(0.01)\n"
        "create.enqueue('a'); pause('connected')\n"
        "create.enqueue('b'); pause('enqueued')\n"
    )
    with closing(Relay(idle_site.db.url)) as relay:
        idle_site.spawn([*MANAGE, "shell", "-c", script], DATABASE_URL=relay.url)
        idle_site.until("connected")
        with relay.expecting(1):
            (idle_site.folder / "connected").unlink()
            idle_site.until("enqueued")


@needs_tasks
def test_a_worker_runs_tasks_wherever_they_are_defined(site):
    script = (
        "from store import elsewhere, tasks\n"
        "for task, arguments in [(tasks.add, [1, 2]), (tasks.count_items, []),\n"
        "                        (elsewhere.shout, ['a']), (elsewhere.whisper, ['B'])]:\n"
        "    print(task.enqueue(*arguments).id)\n"
    )
    receipts = site.manage("shell", "-v0", "-c", script).split()
    assert [site.iii.wait(receipt, 30) for receipt in receipts] == [3, 0, "A", "b"]


@pytest.mark.parametrize("module", ["cases", pytest.param("task_cases", marks=needs_tasks)])
def test_djangos_test_cases_never_touch_the_development_database(idle_site, cluster, module):
    name = idle_site.db.value("select current_database()")
    Database(cluster.url).rows(f"alter database {name} allow_connections false")
    output = idle_site.manage("test", f"store.{module}")
    assert "\nOK\n" in output and "Ran 0" not in output


@needs_tasks
def test_a_task_that_no_worker_could_import_is_refused(idle_site):
    script = (
        "import django\ndjango.setup()\nfrom django.tasks import task\n"
        "@task\ndef lost(): pass\nlost.enqueue()\n"
    )
    (idle_site.folder / "script.py").write_text(script)
    output = run(idle_site, MANAGE[0], "script.py", status=1, DJANGO_SETTINGS_MODULE="settings")
    assert "could not import the task __main__.lost" in output
    assert not idle_site.db.count("iii.job_status")


def test_advice_names_djangos_commands_and_settings(idle_site):
    idle_site.enqueue("create", "a")
    output = idle_site.manage("iii", "doctor", status=1)
    output += idle_site.manage("iii", "enqueue", "missing", "create", status=1)
    assert "`manage.py iii worker -q once`" in output
    assert 'add it to III["CONFIG"] in the settings and run manage.py migrate' in output
    assert "iii-pg " not in output


def test_the_command_passes_its_arguments_on(idle_site):
    assert "--burst" in idle_site.manage("iii", "worker", "--help", "--settings=settings")
    assert "up to date" in idle_site.manage("iii", "migrate", "--check")
    assert "manage.py iii" in idle_site.manage("iii", "nonsense", status=2)


def test_system_checks_name_each_mistake(idle_site):
    wrong = {
        "III": {"DATABSE": "x", "CONFIG": {"queue_configs": {"q": {"max_retrys": 1}}}},
        "DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    }
    output = idle_site.manage("iii", "worker", status=1, SETTINGS=json.dumps(wrong))
    for expected in ("iii.E001", "'DATABSE'", "iii.E002", "max_retries", "iii.E004", "SQLite"):
        assert expected in output
    assert "Traceback" not in output
    output = idle_site.manage("check", status=1, SETTINGS='{"III": {"DATABASE": "other"}}')
    assert "iii.E003" in output
