"""A backend for `django.tasks`.

A job's payload is the task's keyword arguments, so that a FIFO queue finds its group there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from inspect import iscoroutinefunction
from traceback import format_exception
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.tasks import TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import Task, TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string, module_has_submodule

from iii_pgqueue.attempt import current_job
from iii_pgqueue.attempt.failure import failure_of
from iii_pgqueue.attempt.job import current_attempt
from iii_pgqueue.contrib.django import iii
from iii_pgqueue.contrib.django.attempts import after_attempt
from iii_pgqueue.db import jobs, receipts
from iii_pgqueue.errors import InvalidInput, UnknownQueue
from iii_pgqueue.sync_async import Op, in_event_loop, run, run_async

_APP = "iii_pgqueue.contrib.django"
_ARGS = "*args"
_OURS = "django.tasks"  # the key in a job's metadata
_RAISED = re.compile(r"Raised by the task: (\S+)$", re.MULTILINE)
_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "dead": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


class TaskBackend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        # The database knows the queues, and refuses any other.
        super().__init__(alias, {"QUEUES": [], **params})

    def enqueue(self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.validate_task(task)
        if _ARGS in kwargs:
            raise InvalidTask(f"A task can't have a keyword argument named {_ARGS!r}.")
        result = _new_result(task, self.alias, args, kwargs)
        payload = result.kwargs | ({_ARGS: result.args} if args else {})
        function_id, run_at = task.module_path, task.run_after
        if function_id not in iii.internals.registry.handlers:
            _require_importable(task)
            function_id = _any_task(task)
        if run_at is not None and timezone.is_naive(run_at):  # USE_TZ is off
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        # Stored, so that this result equals the one that `get_result` makes.
        now = timezone.now()
        moment = (
            now if timezone.is_aware(now) else now.replace(tzinfo=timezone.get_default_timezone())
        )
        about = {"task": task.module_path, "backend": self.alias, "enqueued_at": moment}
        try:
            receipt = iii.enqueue(
                function_id,
                payload,
                queue=task.queue_name,
                run_at=run_at,
                priority=int(task.priority),
                metadata={_OURS: about | ({"run_after": run_at} if run_at else {})},
            )
        except UnknownQueue as error:
            raise InvalidTask(str(error)) from error
        result = replace(result, id=receipt, enqueued_at=now)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        try:
            router = iii.internals.router
            # Django's own tests call `refresh()` on an event loop, where its connection refuses.
            target = router.pool if in_event_loop() and not router.attempt() else router.reader()
            row = run(jobs.history(target, receipts.parse(result_id)))
        except InvalidInput:
            row = None
        handler = row and iii.internals.registry.handlers.get(row["function_id"])
        is_task = handler and handler.function in (_run, _run_async)
        if row is None or not is_task:
            raise TaskResultDoesNotExist(result_id)
        return _result_of(row)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        if apps.is_installed(_APP):
            return []
        return [checks.Error(f"TaskBackend needs {_APP!r} in INSTALLED_APPS.", id="iii.E005")]


def discover() -> None:
    """Give each task in an app's `tasks` module a function id of its own: its dotted path."""
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            module = import_module(f"{app.name}.tasks")
            for task in list(vars(module).values()):
                # By type, since `isinstance` would wake a lazy object.
                if Task in type(task).__mro__ and task.module_path.startswith(
                    f"{module.__name__}."
                ):
                    _register(task.module_path, iscoroutinefunction(task.func), task.queue_name)


def _register(function_id: str, is_async: bool, queue: str = "default") -> None:
    iii.function(function_id, queue)(_run_async if is_async else _run)


def _require_importable(task: Task[Any, Any]) -> None:
    """A worker finds a task by its path, and a worker's `__main__` is another program."""
    path = task.module_path
    try:
        found = None if task.func.__module__ in ("__main__", "__mp_main__") else import_string(path)
    except ImportError:
        found = None
    if not isinstance(found, Task):
        raise InvalidTask(
            f"A worker could not import the task {path}. Define it in a module, such as an app's "
            "tasks.py, and not in a script or a shell."
        )


def _any_task(task: Task[Any, Any]) -> str:
    """The function that imports a task by its path, since a worker may not have loaded it."""
    return f"{_OURS}::run_async" if iscoroutinefunction(task.func) else f"{_OURS}::run"


def _run(payload: Any) -> Any:
    row = run(_history(current_job().id))
    result = _result_of(row)
    with _reporting(result, row["last_chance"]) as returned:
        task_started.send(type(result.task.get_backend()), task_result=result)
        return returned(_call(result))


async def _run_async(payload: Any) -> Any:
    row = await run_async(_history(current_job().id))
    result = await sync_to_async(_result_of)(row)  # it may import a module
    with _reporting(result, row["last_chance"]) as returned:
        await task_started.asend(type(result.task.get_backend()), task_result=result)
        return returned(await _call(result))


def _call(result: TaskResult[Any, Any]) -> Any:
    context: list[object] = [TaskContext(task_result=result)] if result.task.takes_context else []
    return result.task.func(*context, *result.args, **result.kwargs)


@contextmanager
def _reporting(result: TaskResult[Any, Any], last_chance: bool) -> Iterator[Any]:
    """Send `task_finished` once the transaction is over, so that a receiver's writes are kept."""
    attempt = current_attempt()

    def returned(value: Any) -> Any:
        object.__setattr__(result, "_return_value", normalize_json(value))
        return result._return_value  # type: ignore[attr-defined]

    def send(status: TaskResultStatus) -> None:
        object.__setattr__(result, "status", status)
        object.__setattr__(result, "finished_at", timezone.now())
        task_finished.send(type(result.task.get_backend()), task_result=result)

    def finished(error: BaseException | None) -> None:
        if error is None:  # and the attempt has a `failure` only if it is suspended
            return None if attempt.failure else send(TaskResultStatus.SUCCESSFUL)
        outcome = failure_of(attempt, error).outcome
        if outcome in ("rejected", "cancelled") or (
            last_chance and outcome in ("failed", "timed_out")
        ):
            traceback = "".join(format_exception(error))
            result.errors.append(TaskError(exception_class_path=_path(error), traceback=traceback))
            with suppress(type(error)):
                try:
                    raise error  # receivers look for it in `sys.exc_info()`
                finally:
                    send(TaskResultStatus.FAILED)
        return None

    after_attempt.get().append(finished)
    try:
        yield returned
    except BaseException as error:
        # Only the traceback is stored, and a result must name the error's class.
        error.add_note(f"Raised by the task: {_path(error)}")
        raise


def _path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def _history(receipt: str) -> Op[Any]:
    return jobs.history(iii.internals.router.reader(), receipt)


def _new_result(
    task: Task[Any, Any], backend: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TaskResult[Any, Any]:
    return TaskResult(
        task=task,
        id="",
        status=TaskResultStatus.READY,
        enqueued_at=None,
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=list(args),
        kwargs=dict(kwargs),
        backend=backend,
        errors=[],
        worker_ids=[],
    )


def _result_of(row: dict[str, Any]) -> TaskResult[Any, Any]:
    # A schedule or `iii-pg enqueue` names a task by its function id alone.
    about = (row["metadata"] or {}).get(_OURS, {})
    path, attempts = about.get("task", row["function_id"]), row["attempts"]
    task = import_string(path)
    if not isinstance(task, Task):
        raise InvalidTask(f"{path} is not a task.")
    kwargs = {} if row["payload"] is None else row["payload"]
    if not isinstance(kwargs, dict):
        raise InvalidTask(f"The payload of {path} must be an object, of its keyword arguments.")
    backend = about.get("backend", task.backend)
    task = task.using(
        priority=row["priority"],
        queue_name=row["queue"],
        run_after=_moment(about.get("run_after")),
        backend=backend,
    )
    result = replace(
        _new_result(task, backend, kwargs.pop(_ARGS, []), kwargs),
        id=row["id"],
        status=_STATUSES.get(row["status"], TaskResultStatus.READY),
        enqueued_at=_enqueued_at(about.get("enqueued_at", row["enqueued_at"]), attempts),
        started_at=_moment(attempts[0]["started_at"]) if attempts else None,
        last_attempted_at=_moment(attempts[-1]["started_at"]) if attempts else None,
        finished_at=_moment(row["finished_at"]),
        errors=[_error_of(each) for each in attempts if each["error"] is not None],
        worker_ids=[each["worker"] for each in attempts],
    )
    object.__setattr__(result, "_return_value", row["result"])
    return result


def _enqueued_at(text: str, attempts: list[dict[str, Any]]) -> datetime | None:
    """By the producer's clock, unless that is so far ahead that it would follow the start."""
    moments = [text, *(each["started_at"] for each in attempts)]
    return _moment(min(moments, key=datetime.fromisoformat))


def _error_of(attempt: dict[str, Any]) -> TaskError:
    named = _RAISED.findall(attempt["error"]) or ["iii_pgqueue.errors.IIIError"]
    path = "builtins.TimeoutError" if attempt["outcome"] == "timed_out" else named[-1]
    return TaskError(exception_class_path=path, traceback=_without_note(attempt["error"]))


def _without_note(traceback: str) -> str:
    lines = traceback.splitlines(keepends=True)
    return "".join(line for line in lines if not _RAISED.search(line))


def _moment(text: str | None) -> datetime | None:
    if text is None:
        return None
    moment = datetime.fromisoformat(text)
    return moment if settings.USE_TZ else timezone.make_naive(moment)


_register(f"{_OURS}::run", is_async=False)
_register(f"{_OURS}::run_async", is_async=True)
