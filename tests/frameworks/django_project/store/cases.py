"""An application's own tests, for `manage.py test`."""

import io
from datetime import timedelta

from asgiref.sync import sync_to_async
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import UUIDField, Value
from django.test import TestCase, TransactionTestCase

from iii_pgqueue import DatabaseError, TransactionError
from iii_pgqueue.contrib.django import iii
from iii_pgqueue.testing import drain, drain_async, enqueued
from store import jobs, workflows
from store.models import Item


def names():
    return sorted(Item.objects.values_list("name", flat=True))


class Shared:
    def setUp(self):
        self.assertEqual((enqueued(iii), iii.state.scopes()), ([], []))

    def test_an_enqueue_joins_atomic(self):
        with self.assertRaises(ValueError), transaction.atomic():
            jobs.create.enqueue("undone")
            raise ValueError
        with self.assertNumQueries(1):
            jobs.create.enqueue("kept")
        self.assertEqual([job.payload for job in enqueued(iii, "create")], ["kept"])

    def test_drain_runs_jobs_and_their_children_on_this_connection(self):
        receipt = jobs.untouched.enqueue("a")
        parent, child = drain(iii)
        self.assertEqual((parent.id, child.parent_id), (receipt, receipt))
        self.assertEqual(child.result, jobs.ask("pg_backend_pid()"))
        self.assertEqual((names(), iii.wait(receipt)), (["a"], True))

    def test_a_receipt_is_text_to_the_orm(self):
        receipt = jobs.create.enqueue("a")
        Item.objects.create(name=receipt, details={"job": receipt})
        found = Item.objects.filter(name__in=[receipt], details__job=receipt)
        as_uuid = found.annotate(job=Value(receipt, UUIDField())).get(job=receipt).job
        self.assertEqual(str(as_uuid), receipt)

    def test_a_failed_job_leaves_nothing(self):
        Item.objects.create(name="mine")
        for function, error in [
            (jobs.create_then_fail, ValueError),
            (jobs.swallow, TransactionError),
            (jobs.dangle, DatabaseError),
        ]:
            receipt = function.enqueue("a")
            with self.assertRaises(error):
                drain(iii)
            self.assertEqual(iii.job(receipt).status, "dead")
        self.assertEqual((names(), enqueued(iii)), (["mine"], []))

    def test_an_async_job_sees_the_tests_rows(self):
        Item.objects.create(name="mine")
        jobs.create_async.enqueue("a")
        self.assertEqual(drain(iii)[0].result, 2)
        self.assertEqual(names(), ["a", "child of a", "mine"])

    def test_inner_blocks(self):
        kinds = jobs.inner_blocks, jobs.inner_blocks_async, jobs.inner_blocks_not_atomic
        for name, function in zip("abc", kinds, strict=True):
            function.enqueue(name)
        drain(iii)
        self.assertEqual(names(), [f"{n} {end}" for n in "abc" for end in ("before", "kept")])

    def test_on_commit_callbacks_run_after_their_job(self):
        jobs.callbacks.enqueue("a")
        with self.assertLogs("iii_pgqueue"), self.assertRaises(ZeroDivisionError):
            drain(iii)
        drain(iii)
        self.assertEqual(names(), ["a completed", "a last"])

    def test_steps(self):
        kept = workflows.step_then_fail.enqueue("a")
        workflows.step_raises.enqueue("b")
        drain(iii, raise_errors=False)
        self.assertEqual(iii.wait(kept), "a step")
        self.assertEqual(names(), ["a attempt 2", "a callback", "a step", "b last"])

    def test_settings_outlast_a_step_but_not_the_job(self):
        connection.cursor().execute("grant all on store_item to shop")
        workflows.step_keeps_settings.enqueue("acme")
        self.assertEqual(drain(iii)[0].result, "acme shop")
        self.assertEqual(jobs.ask("current_setting('app.tenant') || current_user"), "postgres")

    def test_a_workflow_of_three_days(self):
        receipt = workflows.three_days.enqueue(3 * 86_400)
        drain(iii, advance=timedelta(days=2))
        self.assertEqual(iii.job(receipt).status, "suspended")
        self.assertEqual(names(), ["before", "enqueued on commit"])
        drain(iii, advance=timedelta(days=3))
        self.assertEqual(names(), ["after", "before", "child", "enqueued on commit"])

    def test_an_async_workflow(self):
        workflows.waits_async.enqueue("a")
        drain(iii, advance=1)
        self.assertEqual(names(), ["a first", "a last"])

    def test_mistakes_at_a_wait(self):
        for function, cause in workflows.MISTAKES.items():
            iii.enqueue(function, "a")
            (job,) = drain(iii, raise_errors=False)
            self.assertEqual((job.status, names()), ("dead", []))
            self.assertIn(cause, job.last_error)

    async def test_an_async_test(self):
        await jobs.create.enqueue_async("a")
        await sync_to_async(drain)(iii)
        self.assertEqual(await Item.objects.acount(), 1)
        await jobs.create_async.enqueue_async("b")
        self.assertEqual((await drain_async(iii))[0].result, 2)


class InATransaction(Shared, TestCase):
    pass


class WithFewApps(TransactionTestCase):
    available_apps = ("store",)

    def test_the_flush_takes_the_jobs_too(self):
        jobs.create.enqueue("a")
        self._fixture_teardown()
        self.assertEqual(enqueued(iii), [])


class WithRealCommits(Shared, TransactionTestCase):
    def test_a_real_worker_uses_the_test_database(self):
        receipt = jobs.create.enqueue("a")
        iii.run(burst=True)
        self.assertEqual((names(), iii.job(receipt).status), (["a"], "completed"))

    def test_the_command_uses_the_test_database(self):
        out = io.StringIO()
        call_command("iii", "enqueue", "once", "create", '"a"', stdout=out)
        self.assertEqual([job.id for job in enqueued(iii)], out.getvalue().split())
        with self.assertRaises(CommandError):
            call_command("iii", "enqueue", "missing", "create", stderr=out)

    def test_an_idle_connection_of_ours_does_not_keep_the_database_from_being_dropped(self):
        with self.assertRaises(TimeoutError):
            iii.wait(jobs.create.enqueue("a"), timeout=0.05)
        self.assertIn(connection.settings_dict["NAME"], iii.internals.router.pool.url)
