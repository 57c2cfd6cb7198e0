"""The workers, and the faults that befall them and their server."""

import os
import signal
import threading
import time
from contextlib import suppress

import psycopg

LIVENESS = 2
ROLE = "app"
"""The workers' role. A superuser would have no connection limit."""
FAULTS = {
    "kill_child": 4,
    "kill_worker": 3,
    "freeze_child": 2,
    "freeze_worker": 4,
    "cut_connections": 4,
    "crash_server": 2,
    "deploy": 1,
    "hold_keys": 1,
    "limit_connections": 1,
    "server_timeouts": 1,
}
"""Each with its weight."""


class Havoc:
    def __init__(self, server, project, db, random):
        self.server, self.project, self.db, self.random = server, project, db, random
        self.problems = []
        self._workers = [self._start() for _ in range(3)]
        self._leaving = []
        self._thaws = {}
        self._spells = []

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

    def hold_keys(self):
        """An open transaction, such as an operator's, holds the counters that jobs update."""
        self._for_a_while(self._hold, "select from iii.state where scope = 'count' for update")

    def limit_connections(self):
        """The workers get few more than their own threads need, and must all connect again."""
        self.db.rows(f"alter role {ROLE} connection limit 18")
        self.cut_connections()
        self._for_a_while(self._undo, f"alter role {ROLE} connection limit -1")

    def server_timeouts(self):
        """The role gets a timeout for good, and a table is locked for longer, as by VACUUM FULL."""
        self.db.rows(f"alter role {ROLE} reset all")
        setting = self.random.choice(["lock_timeout = '100ms'", "statement_timeout = '1s'"])
        self.db.rows(f"alter role {ROLE} set {setting}")
        self.cut_connections()
        table = self.random.choice(["_jobs", "_finished", "state"])
        self._for_a_while(self._hold, f"lock iii.{table}")

    def _for_a_while(self, spell, statement):
        """It overlaps the faults that follow."""
        thread = threading.Thread(target=spell, args=[statement, self.random.uniform(1.2, 2.5)])
        thread.start()
        self._spells.append(thread)

    def _hold(self, statement, seconds):
        # A crash of the server, or a deadlock, may end it early.
        with suppress(psycopg.OperationalError), self.db.connect() as connection:
            connection.execute(statement)
            time.sleep(seconds)

    def _undo(self, statement, seconds):
        time.sleep(seconds)
        while True:
            with suppress(psycopg.OperationalError, psycopg.InternalError):  # down, or altered too
                return self.db.rows(statement)
            time.sleep(0.1)

    def tend(self):
        """Do what a container's runtime would. Only a first start may fail."""
        for worker in [each for each in self._workers if each.poll() is not None]:
            if "is ready" in worker.log.read_text() and "did not start" not in _last_line(worker):
                self.problems.append(f"a worker exited by itself: {_last_line(worker)}")
            self._replace(worker)

    def thaw(self):
        for timer in [*self._thaws.values(), *self._spells]:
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
