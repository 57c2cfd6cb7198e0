"""The examples in the docs run, and the reference is complete."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import iii_pgqueue
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from support import ROOT, doc_blocks

# What the examples call outside the database.
WORLD = {
    "gateway": SimpleNamespace(charge=lambda order, idempotency_key: f"ch_{idempotency_key}"),
    "crm": SimpleNamespace(push=lambda contact: SimpleNamespace(status_code=200)),
    "upload_page": lambda report, page: None,
}


@pytest.mark.parametrize(
    ("page", "completed"),
    [
        ("jobs.md", 116),
        ("scheduling.md", 2),
        ("deployment.md", 0),
        ("schedules.md", 1),
        ("topics.md", 5),
    ],
)
def test_a_pages_examples_run_in_order(db, page, completed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("III_DATABASE_URL", db.url)
    (tmp_path / "iii-config.yaml").write_text("".join(doc_blocks(page, "yaml")))
    migrate(db.url, load_config())
    names = dict(WORLD)
    for block in doc_blocks(page, "python"):
        exec(block, names)
    names["iii"].run(burst=True)
    assert db.count("iii.attempts where outcome = 'failed'") == 0
    assert db.count("iii.attempts where outcome = 'completed'") == completed


def test_the_sql_example_runs(db):
    db.rows(*doc_blocks("sql.md", "sql"))
    assert db.rows("select payload, status from iii.job_status") == [
        ({"email": "a@example.com"}, "scheduled")
    ]


def test_the_readmes_example_runs(iii, db, project):
    (config,), (code,) = doc_blocks("../README.md", "yaml"), doc_blocks("../README.md", "python")
    (project.folder / "iii-config.yaml").write_text(config)
    (project.folder / "jobs.py").write_text(code)
    (session,) = (text for text in doc_blocks("../README.md", "sh") if "iii-pg migrate" in text)
    script = f'iii-pg() {{ "{sys.executable}" -m iii_pgqueue "$@"; }}\n{session}'
    subprocess.run(["bash", "-ec", script], cwd=project.folder, env=project.env, check=True)
    assert db.column("select status from iii.job_status") == ["completed"] * 2
    assert iii.state.get("balances", 7) == "12.00"


def test_the_demo_runs():
    demo = [sys.executable, ROOT / "examples" / "orders" / "demo.py"]
    output = subprocess.run(demo, capture_output=True, text=True, check=True).stdout
    assert re.search(r"o-3\W+payments::process\W+2\W+completed", output)


def test_the_sql_reference_names_real_columns(db):
    page = (ROOT / "docs" / "sql.md").read_text()
    relations = re.findall(r"^\| `(iii\.\w+)` \|.*\| (.*) \|$", page, re.MULTILINE)
    assert len(relations) == 14
    for relation, listed in relations:
        db.rows(f"select {', '.join(re.findall(r'`(.*?)`', listed))} from {relation}")


def test_the_python_reference_has_every_public_name(iii):
    page = (ROOT / "docs" / "api.md").read_text()
    members = [
        name for kind in (iii, iii.state, iii.schedules, iii_pgqueue.Job) for name in dir(kind)
    ]
    public = {name.removesuffix("_async") for name in members if name[0] != "_"}
    names = (public | set(iii_pgqueue.__all__)) - {"of", "options"}
    assert [name for name in names if not re.search(rf"[`.( ]{name}\b", page)] == []


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_documented_grants_let_another_role_work(db, project):
    db.rows("create role app login")
    db.rows(*doc_blocks("deployment.md", "sql"))
    project.env["III_DATABASE_URL"] = db.url.replace("postgres@", "app@")
    project.write('iii.register_function("f", lambda _: iii.state.set("s", "k", 1))')
    project.run("enqueue", "default", "f", "--dedupe-key", "k", check=True)
    assert "WARNING" not in project.burst().stderr
    assert db.count("iii.state") == 1


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"/{page.name})" not in table] == []
