"""The tutorial and the page on tasks run as they are written."""

import re
import subprocess
import sys

from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from support import Project, doc_blocks


def test_the_page_on_tasks_runs(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("III_DATABASE_URL", db.url)
    (tmp_path / "iii-config.yaml").write_text(*doc_blocks("tasks.md", "yaml"))
    migrate(db.url, load_config())
    names = {"__name__": __name__}
    for block in doc_blocks("tasks.md", "python"):
        exec(block, names)
    names["iii"].shutdown()
    statuses = db.rows("select status, count(*) from iii.job_status group by 1 order by 1")
    assert statuses == [("completed", 103), ("dead", 1), ("scheduled", 1)]


def test_the_tutorial_runs(empty_database_url, tmp_path):
    for block in doc_blocks("tutorial.md", "yaml") + doc_blocks("tutorial.md", "python"):
        (tmp_path / re.match(r"# (\S+)", block)[1]).write_text(block)
    commands = (
        f'python() {{ "{sys.executable}" "$@"; }}; iii-pg() {{ python -m iii_pgqueue "$@"; }}'
    )
    env = Project(tmp_path, empty_database_url).env | {"COLUMNS": "250"}
    for line in "".join(doc_blocks("tutorial.md", "sh")).splitlines():
        command = ["bash", "-c", f"{commands}; {line}"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stdout, done.stderr)
        assert line.partition("# prints ")[2] in done.stdout, line
