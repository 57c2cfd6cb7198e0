"""`--reload`: a process that watches the application's code and its configuration file."""

from __future__ import annotations

import logging
import os
import sys
import sysconfig
from contextlib import suppress
from importlib.util import cache_from_source
from itertools import count
from pathlib import Path

from iii_pgqueue.worker.parent import Parent

_INSTALLED = ("site-packages", "dist-packages")

log = logging.getLogger("iii_pgqueue.worker")


class Watcher:
    def __init__(self) -> None:
        self.config = os.path.realpath(os.environ.get("III_CONFIG") or "iii-config.yaml")
        """A worker process corrects this, if the application names another file."""

    def run(self, parent: Parent) -> None:
        """Says `watching` once no change can be missed, and then `changed` for each."""
        import watchfiles

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        folders = _code_folders()
        python = watchfiles.PythonFilter()

        def matters(change: watchfiles.Change, name: str) -> bool:
            path = Path(name)
            if name == self.config or path.name in ("iii-config.yaml", "iii-config.yml"):
                return True
            inside = any(map(path.is_relative_to, folders))
            return inside and python(change, name) and not _is_installed(path)

        # The file's folder, since an editor saves by putting a new file in its place.
        watched = _outermost({*folders, Path(self.config).parent})
        batches = watchfiles.watch(
            *watched,
            watch_filter=matters,
            rust_timeout=100,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        for number, changes in zip(count(), batches):
            if number == 0:
                log.info("watching %s and %s", ", ".join(map(str, folders)), self.config)
                parent.say("watching")
            for _, name in changes:
                # Python trusts its bytecode if the source has the same size and the same second.
                with suppress(OSError):
                    Path(cache_from_source(name)).unlink()
            if changes:
                parent.say("changed", min(name for _, name in changes))


def _code_folders() -> list[Path]:
    """The current folder, and any other on the import path that holds no installed code."""
    paths = sysconfig.get_paths()
    standard = [Path(paths[name]).resolve() for name in ("stdlib", "scripts")]
    folders = {Path(entry).resolve() for entry in sys.path}
    own = {f for f in folders if not _is_installed(f) and not any(map(f.is_relative_to, standard))}
    return _outermost({Path.cwd(), *own})


def _is_installed(path: Path) -> bool:
    return any(name in path.parts for name in _INSTALLED)


def _outermost(folders: set[Path]) -> list[Path]:
    return sorted(f for f in folders if f.is_dir() and folders.isdisjoint(f.parents))
