"""`--max-jobs` and `--max-memory`: when a process has done enough, and is to be replaced.

Threads: the "exchange" thread counts jobs and asks for room. The main one reads `reached`.
"""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable

from iii_pgqueue.errors import ConfigError

_MIB = 2**20


class ProcessLimits:
    def __init__(
        self, max_jobs: int | None, max_memory: int | None, on_reached: Callable[[], object]
    ) -> None:
        self._max_jobs = max_jobs
        self._max_memory = max_memory
        self._on_reached = on_reached
        self.claimed = 0
        self.reached: str | None = None
        """Which limit, in words. Once it is set, the process claims nothing more."""

    def check_at_start(self) -> None:
        """A process that starts over its limit would be replaced after every claim."""
        if self._max_memory is not None and (used := _peak_memory()) >= self._max_memory:
            raise ConfigError(
                f"--max-memory is {self._max_memory / _MIB:.0f} MiB, but a process needs "
                f"{used / _MIB:.0f} MiB before its first job"
            )

    def room(self, wanted: int) -> int:
        """How many of `wanted` more jobs the process may claim."""
        if self.reached is None:
            if self._max_jobs is not None and self.claimed >= self._max_jobs:
                self.reached = f"it has taken {self.claimed} jobs (--max-jobs)"
            elif self._max_memory is not None and (used := _peak_memory()) > self._max_memory:
                self.reached = f"it has used {used / _MIB:.0f} MiB (--max-memory)"
            else:
                return min(wanted, self._max_jobs - self.claimed) if self._max_jobs else wanted
        self._on_reached()
        return 0


def _peak_memory() -> int:
    """In bytes. The peak, since Python seldom gives memory back, and a poll would miss a spike."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
