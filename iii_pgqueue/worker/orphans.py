"""The processes that handlers leave behind, which the supervisor ends or reaps."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from iii_pgqueue.worker.parent import VARIABLE, Link


def end_those_of(link: Link, pipe: int) -> None:
    """Kill what a worker process started, now that it has gone with jobs unfinished. Linux only.

    A process pool would wait for work for ever, and a command would run beside the job's next
    attempt. One that left our process group, as with `start_new_session`, is meant to outlive it.
    """
    variable = f"{VARIABLE}={link.text}".encode()
    reports = f"pipe:[{os.fstat(pipe).st_ino}]"
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pid = int(folder.name)
            # What it executed has its environment, and what it only forked has its open files.
            if os.getpgid(pid) == os.getpgrp() and (
                variable in (folder / "environ").read_bytes().split(b"\0")
                or str((folder / "fd" / str(link.reports)).readlink()) == reports
            ):
                os.kill(pid, signal.SIGKILL)


def reap_all_but(ours: Collection[int]) -> None:
    """As PID 1 of a container we adopt every orphan, which stays a zombie until we wait for it."""
    if not hasattr(os, "waitid"):
        return
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in ours:
                return  # its own end wakes the supervisor, which then comes here again
            os.waitid(os.P_PID, ended.si_pid, os.WEXITED)
