"""`make test-matrix`: the tests on the oldest and the newest of what the project supports.

PostgreSQL comes from conda-forge unless the machine has that version. Arguments go to pytest.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from iii_pgqueue.devdb.binaries import NEWEST, OLDEST

ROOT = Path(__file__).resolve().parent.parent
_PROBE = "import ensurepip, sys; print(sys.implementation.name, *sys.version_info[:4])"


def pythons():
    """Each supported release on the PATH or in pyenv, by version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = tuple(map(int, re.findall(r"\d+", project["requires-python"])))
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


def environment(version, python):
    """A virtual environment with the project installed, which later runs use again."""
    folder = ROOT / f".venv-{version}"
    installed = folder / ".installed"
    if not installed.exists() or installed.read_text() != (ROOT / "pyproject.toml").read_text():
        subprocess.run([python, "-m", "venv", folder], check=True)
        install = [folder / "bin/pip", "install", "--quiet", "--editable", ".[dev]"]
        subprocess.run(install, cwd=ROOT, check=True)
        installed.write_text((ROOT / "pyproject.toml").read_text())
    return folder


def main():
    available, results = pythons(), {}
    for postgres, release in [(OLDEST, min(available)), (NEWEST, max(available))]:
        version = ".".join(map(str, release))
        cell = f"PostgreSQL {postgres}, Python {version}"
        print(f"== {cell}", flush=True)
        pytest = environment(version, available[release]) / "bin/pytest"
        env = {**os.environ, "III_PG_VERSION": str(postgres)}
        env.pop("III_PG_BIN", None)  # it would outrank the version
        done = subprocess.run([pytest, "-n", "2", *sys.argv[1:]], cwd=ROOT, env=env)
        results[cell] = done.returncode == 0
    for cell, passed in results.items():
        print(f"{cell}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
