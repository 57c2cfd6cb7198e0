"""What one measurement does, and the payload that every system is given."""

import time
from dataclasses import dataclass

BULK_SIZE = 5000
NAP_SECONDS = 0.1
LATENCY_GAP_SECONDS = 0.02
STEPS = 3
CALLS_IN_A_ROW = 10
RESULTS_TABLE = "create table results (k text primary key, v jsonb)"


@dataclass(frozen=True)
class Case:
    system: str  # the module that runs it
    work: str
    jobs: int
    concurrency: int = 10
    style: str = "sync"  # ours: "sync" or "async"
    groups: int = 0  # FIFO groups; 0 is a standard queue
    group_concurrency: int = 0  # with it, the groups are on a standard queue
    producers: int = 1
    workers: int = 1
    tuning: int | str | None = None  # a peer's batch size or pool
    release: str | None = None  # ours: a folder with another release's code

    # Hardships, for ours only.
    old_snapshot: bool = False
    backlog: int = 0
    scheduled: int = 0
    paused: int = 0
    priorities: int = 1
    queues: int = 1
    payload_bytes: int = 100

    def payload(self, n):
        group = n % self.groups if self.groups else 0
        return {"n": n, "to": f"user{n}@example.com", "group": group, "at": time.time()}

    def batches(self):
        for low in range(0, self.jobs, BULK_SIZE):
            yield [self.payload(n) for n in range(low, min(low + BULK_SIZE, self.jobs))]


def expect(what, found, wanted):
    """A fast run that did the wrong work must not become a figure."""
    if found != wanted:
        raise RuntimeError(f"{what}: expected {wanted}, found {found}")
