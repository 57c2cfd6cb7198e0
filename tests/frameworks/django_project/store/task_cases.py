"""What Django documents of a `django.tasks` backend, for `manage.py test`."""

import logging
import uuid
from datetime import datetime, timedelta

from asgiref.sync import sync_to_async
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, override_settings
from django.utils import timezone

from iii_pgqueue import InvalidInput
from iii_pgqueue.contrib.django import iii
from iii_pgqueue.testing import drain, enqueued
from store import jobs, tasks
from store.cases import names
from store.models import Item

logging.getLogger("django.tasks").disabled = True


class Backend(TestCase):
    def test_features(self):
        for feature in ("defer", "async_task", "get_result", "priority"):
            self.assertTrue(getattr(default_task_backend, f"supports_{feature}"))

    def test_a_result_from_start_to_finish(self):
        result = tasks.add.enqueue(1, b=2)
        self.assertEqual((result.status, result.attempts), (TaskResultStatus.READY, 0))
        self.assertEqual((result.args, result.kwargs, result.backend), ([1], {"b": 2}, "default"))
        self.assertEqual(tasks.add.get_result(result.id), result)
        with self.assertRaisesMessage(ValueError, "not finished"):
            _ = result.return_value
        self.assertEqual(drain(iii)[0].function_id, "store.tasks.add")

        result.refresh()
        self.assertEqual((result.status, result.return_value), (TaskResultStatus.SUCCESSFUL, 3))
        self.assertEqual((result.errors, result.worker_ids), ([], ["drain"]))
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)
        self.assertEqual(tasks.add.get_result(result.id), result)

    def test_results_that_are_not_there(self):
        for missing in ("nonsense", str(uuid.uuid4()), jobs.create.enqueue("a")):
            with self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(missing)
        with self.assertRaises(TaskResultMismatch):
            tasks.flaky.get_result(tasks.add.enqueue(1).id)

    def test_retries_and_the_context(self):
        result = tasks.flaky.enqueue(succeed_on=3)
        drain(iii, raise_errors=False)
        result.refresh()
        self.assertEqual(result.return_value, [result.id, "RUNNING", 2])
        self.assertEqual((result.attempts, names()), (3, ["attempt 3"]))
        self.assertLess(result.started_at, result.last_attempted_at)

    def test_failure(self):
        result = tasks.return_a_set.enqueue()
        drain(iii, raise_errors=False)
        result.refresh()
        self.assertEqual(result.status, TaskResultStatus.FAILED)
        self.assertIs(result.errors[0].exception_class, TypeError)
        self.assertRegex(result.errors[0].traceback, r"(?s)Traceback.*\nTypeError: [^\n]*\n\Z")

    def test_priority_and_defer(self):
        tomorrow = timezone.now() + timedelta(days=1)
        later = tasks.add.using(run_after=tomorrow, priority=100).enqueue(0)
        for priority in (0, -100, 50):
            tasks.add.using(priority=priority).enqueue(priority)
        self.assertEqual([job.result for job in drain(iii)], [50, 0, -100])
        self.assertEqual(tasks.add.get_result(later.id).task, later.task)
        self.assertEqual(enqueued(iii)[0].run_at, tomorrow)

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_a_naive_time_is_local_without_time_zones(self):
        local = datetime.fromisoformat("2100-01-01T09:00")
        result = tasks.add.using(run_after=local).enqueue(0)
        self.assertEqual(enqueued(iii)[0].run_at.isoformat(), "2100-01-01T00:00:00+00:00")
        self.assertEqual(tasks.add.get_result(result.id).task.run_after, local)

    def test_queues_and_groups(self):
        tasks.record.enqueue("a", account=7)
        self.assertEqual([(job.queue, job.group_key) for job in drain(iii)], [("fifo", "7")])
        with self.assertRaisesMessage(InvalidInput, "account"):
            tasks.record.enqueue("a")
        with self.assertRaisesMessage(InvalidTask, "not declared"):
            tasks.add.using(queue_name="missing").enqueue(1)

    def test_arguments_must_be_json(self):
        with self.assertRaises(TypeError):
            tasks.add.enqueue(timezone.now())

    def test_an_enqueue_joins_atomic(self):
        with transaction.atomic():
            tasks.add.enqueue(1)
            transaction.set_rollback(True)
        self.assertEqual(enqueued(iii), [])

    def test_any_producer_may_name_a_task(self):
        receipt = iii.enqueue("store.tasks.add", {"a": 1, "b": 2})
        drain(iii)
        self.assertEqual(tasks.add.get_result(receipt).return_value, 3)

    async def test_async(self):
        await Item.objects.acreate(name="a")
        result = await tasks.count_items.aenqueue()
        await sync_to_async(drain)(iii)
        await result.arefresh()
        self.assertEqual(result.return_value, 1)

    def test_a_task_that_waits_has_not_finished(self):
        heard = []

        def listen(task_result, **_):
            heard.append(task_result.status)

        signals.task_finished.connect(listen)
        self.addCleanup(signals.task_finished.disconnect, listen)
        tasks.nap.enqueue()
        drain(iii)
        self.assertEqual(heard, [])
        drain(iii, advance=timedelta(days=1))
        self.assertEqual(heard, ["SUCCESSFUL"])

    def test_signals(self):
        heard = []

        def listen(sender, signal, task_result, **_):
            heard.append((signal, task_result.status))
            if signal is signals.task_finished:
                Item.objects.create(name=task_result.status)

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(listen, sender=type(tasks.add.get_backend()))
            self.addCleanup(signal.disconnect, listen, sender=type(tasks.add.get_backend()))
        for succeed_on in (1, 9):
            tasks.flaky.enqueue(succeed_on)
            Item.objects.filter(name="attempt 1").delete()
            drain(iii, raise_errors=False)

        enqueue, start = (signals.task_enqueued, "READY"), (signals.task_started, "RUNNING")
        success, failure = ((signals.task_finished, end) for end in ("SUCCESSFUL", "FAILED"))
        self.assertEqual(heard, [enqueue, start, success, enqueue, *[start] * 3, failure])
        self.assertEqual(names(), ["FAILED", "SUCCESSFUL"])
