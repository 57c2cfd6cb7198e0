"""`make test-matrix`: the tests on the oldest and the newest of what the project supports.

One run has the oldest PostgreSQL and Python, with each dependency at the floor that pyproject.toml
declares. The other has the newest of everything.

PostgreSQL comes from conda-forge unless the machine has that version. Arguments go to pytest.
"""

import os
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

from iii_pgqueue.devdb.binaries import NEWEST, OLDEST

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_PROBE = "import ensurepip, sys; print(sys.implementation.name, *sys.version_info[:4])"


def pythons():
    """Each supported release on the PATH or in pyenv, by version."""
    oldest = tuple(map(int, re.findall(r"\d+", PROJECT["requires-python"])))
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*pyenv.glob("versions/*/bin"), *map(Path, os.get_exec_path())]
    found = {}
    for path in (path for folder in folders for path in folder.glob("python3*")):
        if re.fullmatch(r"python3(\.\d+)?", path.name) and os.access(path, os.X_OK):
            answer = subprocess.run([path, "-c", _PROBE], capture_output=True, text=True).stdout
            match answer.split():
                case ["cpython", *numbers, "final"]:
                    found.setdefault(tuple(map(int, numbers)), path)
    return {version: path for version, path in found.items() if version >= oldest}


def lowest_pins():
    """Each requirement that users install, pinned to its floor."""
    extras = (each for name, each in PROJECT["optional-dependencies"].items() if name != "dev")
    requirements = map(Requirement, chain(PROJECT["dependencies"], *extras))
    return [
        f"{each.name}=={bound.version}"
        for each in requirements
        for bound in each.specifier
        if bound.operator == ">="
    ]


def environment(name, python, pins):
    """A virtual environment with the project installed, in which all else is the newest."""
    folder = ROOT / f".venv-{name}"
    if not (folder / "bin/pip").exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--upgrade", "--upgrade-strategy=eager"]
    subprocess.run([*install, "--editable", ".[dev]", *pins], cwd=ROOT, check=True)
    return folder


def main():
    available, results = pythons(), {}
    for postgres, release, libraries, pins in [
        (OLDEST, min(available), "lowest", lowest_pins()),
        (NEWEST, max(available), "newest", []),
    ]:
        version = ".".join(map(str, release))
        cell = f"PostgreSQL {postgres}, Python {version}, the {libraries} libraries"
        print(f"== {cell}", flush=True)
        pytest = environment(f"{version}-{libraries}", available[release], pins) / "bin/pytest"
        env = {**os.environ, "III_PG_VERSION": str(postgres)}
        env.pop("III_PG_BIN", None)  # it would outrank the version
        done = subprocess.run([pytest, "-n", "3", *sys.argv[1:]], cwd=ROOT, env=env)
        results[cell] = done.returncode == 0
    for cell, passed in results.items():
        print(f"{cell}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
