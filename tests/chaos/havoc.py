"""The workers, and the faults that befall them and their server."""

import os
import signal
import threading
from contextlib import suppress

import psycopg

LIVENESS = 2
FAULTS = {
    "kill_child": 4,
    "kill_worker": 3,
    "freeze_child": 2,
    "freeze_worker": 4,
    "cut_connections": 4,
    "crash_server": 2,
    "deploy": 1,
}
"""Each with its weight."""


class Havoc:
    def __init__(self, server, project, db, random):
        self.server, self.project, self.db, self.random = server, project, db, random
        self.problems = []
        self._workers = [self._start() for _ in range(3)]
        self._leaving = []
        self._thaws = {}

    def kill_child(self):
        if child := self._a_child(self._a_worker()):
            _signal(child, signal.SIGKILL)

    def kill_worker(self):
        worker = self._a_worker()
        _signal(-worker.pid, signal.SIGKILL)
        worker.wait()
        self._replace(worker)

    def freeze_child(self):
        if child := self._a_child(worker := self._a_worker()):
            self._freeze(worker, child)

    def freeze_worker(self):
        worker = self._a_worker()
        self._freeze(worker, -worker.pid)

    def cut_connections(self):
        pids = self.db.column(
            "select pid from pg_stat_activity where application_name = 'iii-pgqueue'"
        )
        share = self.random.choice([0.3, 1])
        victims = self.random.sample(pids, int(len(pids) * share))
        self.db.rows("select pg_terminate_backend(pid) from unnest(%s::integer[]) pid", victims)

    def crash_server(self):
        self.server.stop("immediate")
        self.server.start()

    def take_claims(self):
        """What a freeze ends in, but sure to catch attempts that are about to commit."""
        take = "select iii._take_back(me, '{}', null, false) from iii._workers me where id = %s"
        for worker in self.db.column("select id from iii.workers") * 4:
            with suppress(psycopg.OperationalError), self.db.connect() as connection:
                connection.execute("set lock_timeout = 50")
                connection.execute(take, [worker])

    def deploy(self):
        worker = self._a_worker()
        worker.terminate()
        self._leaving.append(worker)
        self._replace(worker)

    def tend(self):
        """Do what a container's runtime would. Only a first start may fail."""
        for worker in [each for each in self._workers if each.poll() is not None]:
            if "is ready" in worker.log.read_text() and "did not start" not in _last_line(worker):
                self.problems.append(f"a worker exited by itself: {_last_line(worker)}")
            self._replace(worker)

    def thaw(self):
        for timer in self._thaws.values():
            timer.join()

    def stop(self):
        self.thaw()
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers + self._leaving:
            # Before it has said so, it may not yet have a handler for the signal.
            if worker.wait(60) and "is ready" in worker.log.read_text():
                self.problems.append(f"a worker did not stop cleanly: {_last_line(worker)}")

    def _start(self):
        return self.project.worker(
            "--grace=0.1", module="chaos.handlers", III_LIVENESS_SECONDS=str(LIVENESS)
        )

    def _replace(self, worker):
        self._workers[self._workers.index(worker)] = self._start()

    def _a_worker(self):
        """One that is not frozen, waiting for a thaw if only one is left to reap the others."""
        place = self.random.randrange(len(self._workers))
        while True:
            frozen = [w for w in self._workers if w in self._thaws and self._thaws[w].is_alive()]
            awake = [worker for worker in self._workers if worker not in frozen]
            if len(awake) > 1:
                return awake[place % len(awake)]
            self._thaws[frozen[0]].join(0.05)

    def _a_child(self, worker):
        for pid in self.db.column("select pid from iii.workers order by started_at desc"):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == worker.pid:
                    return pid
        return None

    def _freeze(self, worker, pid):
        """Mostly for long enough to be presumed dead."""
        _signal(pid, signal.SIGSTOP)
        seconds = LIVENESS * self.random.choice([0.3, 1.1, 1.5, 2])
        self._thaws[worker] = timer = threading.Timer(seconds, _signal, [pid, signal.SIGCONT])
        timer.start()


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _last_line(worker):
    return worker.log.read_text().strip().rpartition("\n")[2]
