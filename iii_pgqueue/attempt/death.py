"""A job that has just become a dead letter, as an error tracker is told of it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from iii_pgqueue.attempt.attempt import Attempt
from iii_pgqueue.attempt.job import Job

log = logging.getLogger("iii_pgqueue.worker")


class Death(NamedTuple):
    """It has no `error` or `job` if the attempt ended with its process."""

    id: str
    queue: str
    function_id: str
    attempt: int
    outcome: str
    summary: str
    error: BaseException | None = None
    job: Job | None = None

    @classmethod
    def of(cls, attempt: Attempt) -> Death:
        job, failure = Job.of(attempt), attempt.failure
        assert failure is not None
        about = job.id, job.queue, job.function_id, job.attempt
        return cls(*about, failure.outcome, failure.summary or "", attempt.error, job)

    def log(self) -> None:
        fields = {"job_id": self.id, "queue": self.queue, "function_id": self.function_id}
        extra = {**fields, "attempt": self.attempt, "fate": "dead"}
        log.error("%s; moved to the dead letters", self.summary, extra=extra)

    def report(self, hooks: Iterable[Callable[[Death], object]]) -> None:
        for hook in hooks:
            try:
                hook(self)
            except Exception:  # the caller has other jobs to see to
                log.exception("could not report a dead job", extra={"job_id": self.id})
