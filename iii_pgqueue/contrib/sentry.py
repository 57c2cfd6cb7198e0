"""Sentry: one event for each job that dies, with what its last attempt left in the scope."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import sentry_sdk
from sentry_sdk.scope import Scope, use_isolation_scope

from iii_pgqueue import Client, Job
from iii_pgqueue.attempt.death import Death

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint


def instrument(client: Client) -> None:
    # Whether the job dies is known only later, and in another thread.
    scopes = WeakKeyDictionary[Job, Scope]()

    @client.around_job
    def isolate(job: Job) -> Iterator[None]:
        with sentry_sdk.isolation_scope() as scope:
            scopes[job] = scope
            scope.clear_breadcrumbs()
            _tag(scope, job)
            yield

    def report(death: Death) -> None:
        scope = scopes.pop(death.job, None) if death.job else None
        with use_isolation_scope(scope or Scope.get_isolation_scope().fork()) as scope:
            _tag(scope, death)
            scope.set_tag("iii.outcome", death.outcome)
            if death.outcome == "timed_out":
                # The handler saw only a `CancelledError` or a `Revoked`, which shows where it was.
                error = TimeoutError(f"{death.function_id} {death.summary}")
                frames = None if death.error is None else death.error.__traceback__
                issue = ["iii timeout", death.function_id]
                sentry_sdk.capture_exception(error.with_traceback(frames), fingerprint=issue)
            elif death.error is not None:
                sentry_sdk.capture_exception(death.error)
            else:
                sentry_sdk.capture_message(f"{death.function_id}: {death.summary}", "error")

    client.internals.registry.after_death.append(report)
    client.internals.registry.before_exit.append(sentry_sdk.flush)
    Scope.get_global_scope().add_event_processor(_unless_reported)


def _tag(scope: Scope, job: Job | Death) -> None:
    scope.set_transaction_name(job.function_id)
    scope.set_tags({"iii.queue": job.queue, "iii.function_id": job.function_id})
    scope.set_context("job", {"id": str(job.id), "attempt": job.attempt})


def _unless_reported(event: Event, hint: Hint) -> Event | None:
    """Sentry's logging integration would make a second event of the worker's line for a death."""
    return None if getattr(hint.get("log_record"), "fate", None) == "dead" else event
