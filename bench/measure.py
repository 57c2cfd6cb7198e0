"""Run one case in a process of its own, so that no system inherits another's heap or imports."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from case import Case, expect

HERE = Path(__file__).resolve().parent
TIME_LIMIT_SECONDS = 1800


class MeasurementError(Exception):
    pass


def in_fresh_process(case, url, step="measure"):
    """Return what `step(case, url)` of the case's module returns."""
    with tempfile.TemporaryDirectory(prefix="iii-bench-") as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer")
        env = os.environ | {
            "BENCH_SCRATCH": scratch,
            "DJANGO_SETTINGS_MODULE": "shop.settings",
            "III_CONFIG": str(Path(scratch, "iii-config.yaml")),
            "III_DATABASE_URL": url,
        }
        if case.release:
            env["PYTHONPATH"] = case.release
        command = [sys.executable, __file__, json.dumps(asdict(case)), step, answer]
        with log.open("w") as output:
            child = subprocess.Popen(
                command, cwd=HERE, env=env, stdout=output, stderr=output, start_new_session=True
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(TIME_LIMIT_SECONDS)
        finally:
            # A worker left behind would slow every later measurement.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if not answer.exists():
            tail = log.read_text(errors="replace")[-4000:]
            raise MeasurementError(f"{case.system} {case.work} exited {child.returncode}:\n{tail}")
        return json.loads(answer.read_text())


def main():
    fields, step, answer = sys.argv[1:]
    case = Case(**json.loads(fields))
    if case.release:
        loaded = Path(importlib.import_module("iii_pgqueue").__file__).parents[1]
        expect("the code under test", loaded, Path(case.release))
    run = getattr(importlib.import_module(case.system), step)
    Path(answer).write_text(json.dumps(run(case, os.environ["III_DATABASE_URL"])))
    os._exit(0)  # The peers' workers are still running, and their shutdown is not measured.


if __name__ == "__main__":
    main()
