"""What the fault tests share: handlers whose every effect can be counted, and ways to look."""

import os
import sys
import textwrap
from pathlib import Path

from support import eventually

QUICK = {"III_LIVENESS_SECONDS": "2"}
NEVER = {"III_LIVENESS_SECONDS": "86400"}
"""For a test that must pass without anyone being presumed dead."""

HANDLERS = """
import contextlib, ctypes, signal


def started(name):
    '''Note this run in a file, and return its number.'''
    with open(f"{name}.runs", "a") as runs:
        runs.write(f"{os.getpid()}\\n")
    return len(Path(f"{name}.runs").read_text().split())


def hold_the_gil():
    '''Until a byte is written to the named pipe `gil`.'''
    with contextlib.suppress(FileExistsError):
        os.mkfifo("gil")
    pipe, byte = os.open("gil", os.O_RDWR), ctypes.create_string_buffer(1)
    mark("holding")
    while ctypes.PyDLL(None).read(pipe, byte, 1) != 1:
        pass


@iii.function("quick")
def quick(_):
    return os.getpid()


@iii.function("buffered")
def buffered(name):
    run = started(name)
    iii.state.set(name, run, run)
    iii.enqueue("follow_up", run, queue="default")
    mark(f"{name}-{run}")
    pause_until("go")
    return run


@iii.function("transactional")
def transactional(name):
    iii.state.set("locks", name, True)
    current_job().connection.execute("insert into effects values (%s)", [name])
    return buffered(name)

"""
KINDS = ["buffered", "transactional"]


class Rig:
    def __init__(self, project, db):
        self.project, self.db = project, db
        db.rows("create table effects (name text)")
        self.write("")

    def write(self, source, module="jobs"):
        self.project.write(HANDLERS + textwrap.dedent(source), module)

    def enqueue(self, function, payload="job", queue="default"):
        query = "select iii.enqueue(%s, %s, to_jsonb(%s::text))::text"
        return self.db.value(query, queue, function, payload)

    def worker(self, *arguments, **env):
        """A worker that has joined."""
        return self._ready(self.project.worker(*arguments, **env))

    def embedded(self, call="iii.run()", **env):
        code = f"from jobs import *; import logging; logging.basicConfig(level='INFO')\n{call}"
        return self.project.spawn([sys.executable, "-c", code], **env)

    def start(self, how, grace, **env):
        if how == "supervised":
            return self.worker("--grace", str(grace), **env)
        # The program ends at a signal, and its worker with it.
        call = f"""
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
iii.start()
signal.sigwait([signal.SIGTERM])
iii.shutdown({grace})"""
        return self._ready(self.embedded(call, **env))

    def _ready(self, process):
        until_logged(process, "is ready")
        return process

    def runs(self, name="job"):
        """The pid of each run so far."""
        file = self.project.folder / f"{name}.runs"
        return [int(pid) for pid in file.read_text().split()] if file.exists() else []

    def until_run(self, count=1, name="job"):
        eventually(lambda: len(self.runs(name)) >= count, 60)
        return self.runs(name)[count - 1]

    def until_working(self):
        self.db.until(self.enqueue("quick"), "completed", 60)

    def committed_once(self, receipt):
        """Check that one run left all its effects and the others none. Returns its number."""
        db = self.db
        db.until(receipt, "completed", 60)
        ((function, name, run),) = db.rows(
            "select function_id, payload, result from iii.job_status where id = %s", receipt
        )
        assert db.column("select value from iii.state where scope = %s", name) == [run]
        children = db.column("select payload from iii.job_status where parent_id = %s", receipt)
        assert children == [run]
        assert db.count("effects where name = %s", name) == (function == "transactional")
        assert db.outcomes(receipt) == ["completed"]
        return run


def until_logged(process, text, times=1):
    eventually(lambda: process.log.read_text().count(text) >= times, 60)


def is_alive(pid):
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")
        # In a container, there may be nobody to reap an orphan.
        return not (stat.exists() and ") Z " in stat.read_text())
    except (ProcessLookupError, FileNotFoundError):
        return False
