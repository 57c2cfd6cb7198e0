"""The built wheel works outside the checkout."""

import subprocess
import sys
import zipfile

from support import ROOT, Project


def test_the_wheel_migrates_and_runs_a_job(empty_database_url, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["iii_pgqueue"]
    assert (site / "iii_pgqueue" / "py.typed").exists()

    project = Project(tmp_path, empty_database_url)
    project.env["PYTHONPATH"] = str(site)
    project.write("""
        import iii_pgqueue
        iii.register_function("where", lambda _: iii.state.set("s", "k", iii_pgqueue.__file__))
    """)
    project.run("migrate", check=True)
    project.run("enqueue", "default", "where", check=True)
    project.burst()
    assert str(site) in project.run("state", "get", "s", "k", "--json", check=True).stdout
