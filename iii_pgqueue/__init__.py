"""A durable job queue on PostgreSQL."""

from iii_pgqueue.attempt import Job, current_job
from iii_pgqueue.attempt.registry import EnqueueRequest
from iii_pgqueue.client.call import Call
from iii_pgqueue.client.client import Client, InitOptions, register_worker
from iii_pgqueue.client.function import Function
from iii_pgqueue.client.logger import Logger
from iii_pgqueue.client.receipt import Receipt
from iii_pgqueue.client.task import Task
from iii_pgqueue.client.trigger import TriggerAction
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.db.schedules import ScheduleRecord
from iii_pgqueue.errors import (
    ConfigError,
    DatabaseError,
    DatabaseUnavailable,
    IIIError,
    InvalidInput,
    JobFailed,
    Reject,
    Revoked,
    SchemaError,
    Snooze,
    StepFailed,
    TransactionError,
    UnknownQueue,
    WaitTimeout,
    WorkflowError,
)

__all__ = [
    "Call",
    "Client",
    "ConfigError",
    "DatabaseError",
    "DatabaseUnavailable",
    "EnqueueRequest",
    "Function",
    "IIIError",
    "InitOptions",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobRecord",
    "Logger",
    "Receipt",
    "Reject",
    "Revoked",
    "ScheduleRecord",
    "SchemaError",
    "Snooze",
    "StepFailed",
    "Task",
    "TransactionError",
    "TriggerAction",
    "UnknownQueue",
    "WaitTimeout",
    "WorkflowError",
    "current_job",
    "register_worker",
]
