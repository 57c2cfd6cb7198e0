"""Finds PostgreSQL's server programs, and installs them where the machine has none."""

from __future__ import annotations

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from iii_pgqueue.errors import ConfigError

OLDEST = 14
NEWEST = 18


def find_bindir() -> Path:
    """The folder with `postgres`, `initdb` and `pg_ctl`, of major `$III_PG_VERSION` if set."""
    if named := os.environ.get("III_PG_BIN"):
        if _major(Path(named)) < OLDEST:
            raise ConfigError(f"III_PG_BIN: {named} has no PostgreSQL server {OLDEST} or later")
        return Path(named).absolute()

    wanted = os.environ.get("III_PG_VERSION")
    if wanted and not (wanted.isdecimal() and int(wanted) >= OLDEST):
        raise ConfigError(f"III_PG_VERSION must be a major version from {OLDEST}, not {wanted!r}")

    candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if on_path := shutil.which("postgres"):
        candidates.insert(0, Path(on_path).resolve().parent)
    for bindir in candidates:
        major = _major(bindir)
        if major == int(wanted) if wanted else major >= OLDEST:
            return bindir
    return _install(int(wanted or NEWEST))


def _major(bindir: Path) -> int:
    """The server's major version, or 0 if the folder has no server."""
    if not all((bindir / name).exists() for name in ("postgres", "initdb", "pg_ctl")):
        return 0
    banner = subprocess.run([bindir / "postgres", "--version"], capture_output=True, text=True)
    found = re.search(r"\d+", banner.stdout)
    return int(found[0]) if found else 0


def _cache() -> Path:
    # Root's server runs as another user, who can't enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/iii-pgqueue")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "iii-pgqueue"


def _install(major: int) -> Path:
    prefix = _cache() / f"postgresql-{major}"
    prefix.mkdir(parents=True, exist_ok=True)
    complete = prefix / ".complete"
    # Parallel test processes all get here at once.
    with (prefix / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            asyncio.run(_download(major, prefix))
            complete.touch()
    return prefix / "bin"


async def _download(major: int, prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise ConfigError(
            "no PostgreSQL server was found: install one, name its folder in III_PG_BIN, "
            "or run `pip install 'iii-pgqueue[postgres]'` to have one downloaded"
        ) from None

    print(f"Installing PostgreSQL {major} from conda-forge into {prefix}", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [f"postgresql {major}.*"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=_cache() / "pkgs", show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise ConfigError(f"could not install PostgreSQL {major}: {error}") from error
