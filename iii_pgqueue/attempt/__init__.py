"""One running attempt: its context, its buffered effects and its transaction."""

from iii_pgqueue.attempt.job import Job, current_job
from iii_pgqueue.attempt.perform import perform
from iii_pgqueue.attempt.record import Attempt, Desk, Failure, current
from iii_pgqueue.attempt.transaction import PooledTransaction, Transaction

__all__ = [
    "Attempt",
    "Desk",
    "Failure",
    "Job",
    "PooledTransaction",
    "Transaction",
    "current",
    "current_job",
    "perform",
]
