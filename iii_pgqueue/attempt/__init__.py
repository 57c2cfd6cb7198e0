"""One run of a handler: its state, its effects and its transaction."""

from iii_pgqueue.attempt.attempt import Attempt, AttemptContext, current
from iii_pgqueue.attempt.job import Job, current_job
from iii_pgqueue.attempt.perform import perform
from iii_pgqueue.attempt.pooled_transaction import PooledTransaction
from iii_pgqueue.attempt.transaction import Transaction

__all__ = [
    "Attempt",
    "AttemptContext",
    "Job",
    "PooledTransaction",
    "Transaction",
    "current",
    "current_job",
    "perform",
]
