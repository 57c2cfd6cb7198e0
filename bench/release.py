"""Which code is measured: this tree's, or an earlier commit's."""

import contextlib
import functools
import io
import subprocess
import tarfile
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def version_in(folder):
    return tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]["version"]


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise SystemExit(f"git {arguments[0]} failed: {done.stderr.decode().strip()}")
    return done.stdout


@functools.cache
def current():
    commit = git("rev-parse", "--short", "HEAD").decode().strip()
    return {"version": version_in(ROOT), "commit": commit}


def minor(version):
    return tuple(map(int, version.split(".")[:2]))


@dataclass(frozen=True)
class Release:
    folder: str
    version: str

    def has(self, version):
        return minor(self.version) >= minor(version)


@contextlib.contextmanager
def extracted(commit):
    """That commit's package, in a folder that PYTHONPATH can name. None for no commit."""
    if commit is None:
        yield None
        return
    archive = git("archive", commit, "iii_pgqueue", "migrations", "pyproject.toml")
    with tempfile.TemporaryDirectory(prefix="iii-bench-") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield Release(folder, version_in(folder))
