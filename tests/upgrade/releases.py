"""Other releases of the package, each in a folder of its own that PYTHONPATH can name."""

import io
import re
import shutil
import subprocess
import sys
import tarfile

from support import ROOT, Project

RELEASED = "f86a9fa"


def extract_released(folder):
    """Release 0.1, from the repository's history."""
    command = ["git", "archive", RELEASED, "iii_pgqueue", "migrations"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder


class NextRelease:
    """A copy of this release with a higher version of the routines, for a test to change."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("iii_pgqueue", "migrations"):
            shutil.copytree(ROOT / name, folder / name)
        self.edit("db/schema.py", r"^ROUTINES_VERSION = \d+", "ROUTINES_VERSION = 1000")

    def edit(self, path, pattern, replacement):
        file = self.folder / "iii_pgqueue" / path
        text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE)
        assert count, f"{pattern!r} is not in {path}"
        file.write_text(text)

    def add_routines(self, source):
        (self.folder / "iii_pgqueue/db/sql/added.sql").write_text(source)

    def add_revision(self, statement):
        from iii_pgqueue.db.schema import REVISION

        (self.folder / "migrations/versions/9000_next.py").write_text(
            f"revision, down_revision = '9000', {REVISION!r}\n"
            f"def upgrade(op):\n    op.execute({statement!r})\n"
        )
        self.edit("db/schema.py", r'^REVISION = "\d+"', 'REVISION = "9000"')

    def change_protocol(self):
        self.edit("db/schema.py", r"^PROTOCOL = \d+", "PROTOCOL = 1000")
        self.edit("db/sql/basics.sql", r"(_protocol\(\).*\n.*\n +select) \d+", r"\1 1000")


def project_on(release, project):
    """The same folder and database as `project`, with another release installed."""
    folder = project.folder / release.name
    folder.mkdir(exist_ok=True)
    other = Project(folder, project.env["III_DATABASE_URL"])
    other.env["PYTHONPATH"] = str(release)
    where = python(other, "import iii_pgqueue; print(iii_pgqueue.__file__)")
    assert where.startswith(str(release))
    return other


def python(project, code):
    """Run a program in the project's folder, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=project.folder,
        env=project.env,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def dump_schema(cluster, url):
    command = [cluster.bindir / "pg_dump", "--schema-only", "--schema=iii", url]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # `\restrict` lines hold a random key.
    return [line for line in text.splitlines() if not line.startswith("\\")]


def psql(cluster, url, script):
    command = [cluster.bindir / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", url]
    return subprocess.run(command, input=script, capture_output=True, text=True)
