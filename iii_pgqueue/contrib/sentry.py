"""Sentry: each handler's error is reported, tagged with its job."""

from __future__ import annotations

from collections.abc import Iterator

import sentry_sdk

from iii_pgqueue import Client, Job, Snooze


def instrument(client: Client) -> None:
    @client.around_job
    def report(job: Job) -> Iterator[None]:
        with sentry_sdk.isolation_scope() as scope:
            scope.set_transaction_name(job.function_id)
            scope.set_tags({"iii.queue": job.queue, "iii.function_id": job.function_id})
            scope.set_context("job", {"id": job.id, "attempt": job.attempt})
            try:
                yield
            except Snooze:
                pass
            except Exception as error:
                sentry_sdk.capture_exception(error)
