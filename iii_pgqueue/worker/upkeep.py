"""Expiry, retention and the sweep, each at its own pace. The "upkeep" thread owns it all."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from iii_pgqueue.db import upkeep
from iii_pgqueue.db.call import Executor
from iii_pgqueue.db.upkeep import Batch, Positions
from iii_pgqueue.sync_async import Op, run
from iii_pgqueue.worker.service import Service, ThrottledLog

_TIMER_SECONDS = 2.0
_PURGE_SECONDS = 10.0
_SWEEP_STEP_SECONDS = 2.0
_SWEEP_SECONDS = 10.0
_SWEEP_SHARE = 0.0025
_REWIND_SECONDS = 9.0
_RETRY_SECONDS = 2.0
_QUIET_SECONDS = 300.0

log = logging.getLogger("iii_pgqueue.worker")


class _Batches:
    """Calls a routine that resumes where it left off. Each call returns the wait for the next."""

    def __init__(
        self, target: Executor, routine: Callable[[Executor, Positions], Op[Batch]], pause: float
    ) -> None:
        self._target, self._routine, self._pause = target, routine, pause
        self._positions: Positions = {}
        self._rewind_at = 0.0

    def __call__(self) -> float:
        # A row may have been locked as we passed it, or have committed late. So now and then we
        # look from the start, but for no more than a small share of the time.
        began = time.monotonic()
        rewind = began >= self._rewind_at
        more, self._positions = run(self._routine(self._target, {} if rewind else self._positions))
        if rewind:
            self._rewind_at = began + max(_REWIND_SECONDS, 200 * (time.monotonic() - began))
        return 0 if more else self._pause


class Upkeep:
    def __init__(self, target: Executor) -> None:
        self.service = Service("upkeep", self._turn)
        self._target = target
        self._duties: dict[str, Callable[[], float]] = {
            "expiry": _Batches(target, upkeep.run_timers, _TIMER_SECONDS),
            "retention": _Batches(target, upkeep.purge, _PURGE_SECONDS),
            "sweep": self._sweep,
        }
        self._due = dict.fromkeys(self._duties, 0.0)
        self._errors = {name: ThrottledLog(name) for name in self._duties}
        self._logged: dict[str, float] = {}

    def _turn(self) -> float:
        """Do the duty that has been due for longest. One that fails holds up no other."""
        name = min(self._due, key=self._due.__getitem__)
        if self._due[name] <= time.monotonic():
            try:
                pause = self._duties[name]()
            except Exception as error:
                pause = _RETRY_SECONDS
                if not self.service.closed:
                    self._errors[name].add(error)
            self._due[name] = time.monotonic() + pause
        return max(min(self._due.values()) - time.monotonic(), 0)

    def _sweep(self) -> float:
        began = time.monotonic()
        step, now = run(upkeep.sweep(self._target)), time.monotonic()
        self._logged = {note: at for note, at in self._logged.items() if now < at + _QUIET_SECONDS}
        for note in step.notes:
            if note not in self._logged:
                self._logged[note] = now
                log.warning("sweep: %s", note)
        # Some pages cost more than others, such as those full of suspended jobs.
        pause = max(_SWEEP_STEP_SECONDS, (now - began) / _SWEEP_SHARE)
        return min(pause, _SWEEP_SECONDS) if step.more else _SWEEP_SECONDS
