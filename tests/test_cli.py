"""`iii-pg enqueue` and `iii-pg worker`, as a user runs them."""

import json
import os
import pty
import subprocess

import pytest

from support import III_PG

PAYLOADS = "select payload from iii._jobs order by seq"


def refusal(done, status=1):
    assert (done.returncode, done.stdout) == (status, "")
    assert "Traceback" not in done.stderr
    return done.stderr


def test_enqueue_prints_the_receipt(iii, project):
    options = ["--delay", "60", "--priority", "-2", "--dedupe-key", "k", "--metadata", '{"a": 1}']
    first, again = (project.run("enqueue", "default", "f", '{"n": 1}', *options) for _ in range(2))
    assert first.stdout == again.stdout
    job = iii.job(first.stdout)
    assert (job.payload, job.status, job.priority) == ({"n": 1}, "scheduled", -2)
    assert job.metadata == {"a": 1}


def test_the_payload_may_be_piped_or_left_out(db, project):
    project.run("enqueue", "default", "f", "-", input='\ufeff{\r\n "é": 1\r\n}\r\n')
    project.run("enqueue", "default", "f")
    project.run("enqueue", "default", "f", "--file", "-", input="1\n2")
    assert db.column(PAYLOADS) == [{"é": 1}, {}, 1, 2]


def test_wait_prints_the_result_or_fails(db, project):
    db.declare(default={"max_retries": 1})
    project.write('iii.register_function("f", lambda n: 1 / n)')
    project.worker()
    assert project.run("enqueue", "default", "f", "4", "--wait").stdout.split()[1:] == ["0.25"]
    failed = project.run("enqueue", "default", "f", "0", "--wait")
    assert failed.returncode == 1 and "is dead: ZeroDivisionError" in failed.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(db, project, newline):
    lines = ["\ufeff" + '{"a": "x\u2028y"}', "", "  [2]  ", "\t", "null", ""]
    (project.folder / "jobs.jsonl").write_bytes(newline.join(lines).encode())
    done = project.run("enqueue", "default", "f", "--file", "jobs.jsonl")
    assert db.column(PAYLOADS) == [{"a": "x\u2028y"}, [2], None]
    assert done.stdout.split() == db.column("select id::text from iii._jobs order by seq")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"{'g': 1}", " is not JSON"),
        (b'{"g": NaN}', " can't be read: JSON has no NaN"),
        (b'{"g": "caf\xe9"}', " is not UTF-8"),
        (b'{"g": "\\u0000"}', ": the payload holds a NUL"),
        (b"{}", ': FIFO queue "q" groups'),
        (b"[" * 100_000, " can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_a_bad_line_adds_nothing_and_names_it(db, project, bad, cause):
    db.declare(q={"type": "fifo", "message_group_field": "g"})
    (project.folder / "jobs.jsonl").write_bytes(b'{"g": 1}\n\n' * 1500 + bad + b'\n{"g": 1}\n')
    done = project.run("enqueue", "q", "f", "--file", "jobs.jsonl")
    assert f"jobs.jsonl, line 3001{cause}" in refusal(done)
    assert db.count("iii.job_status") == 0


def test_a_big_file_shows_progress_on_a_terminal(db, project):
    (project.folder / "big.jsonl").write_text((json.dumps("x" * 10_000) + "\n") * 500)
    ours, theirs = pty.openpty()
    command = [*III_PG, "enqueue", "default", "f", "--file", "big.jsonl"]
    options = {"cwd": project.folder, "env": project.env | {"TERM": "xterm"}, "check": True}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, **options)
    assert b"Enqueueing" in os.read(ours, 65536)
    assert len(done.stdout.split()) == db.count("iii.job_status") == 500
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["enqueue", "nope", "f"], 1, '"nope" is not declared'),
        (["enqueue", "default", "f", "{"], 1, "the payload is not JSON"),
        (["enqueue", "default", "f", "--run-at", "2030-01-01"], 1, "time zone"),
        (["enqueue", "default", "f", "1", "--file", "-"], 2, "--file takes neither"),
        (["worker"], 2, "name the module"),
        (["worker", "missing"], 1, "there is no module 'missing'"),
        (["worker", "json"], 1, "json has no Client"),
        (["worker", "jobs:nope"], 1, "has no 'nope'"),
        (["worker", "jobs"], 1, "name one, as jobs:iii or jobs:other"),
        (["worker", "jobs:iii", "-q", "nope"], 1, '"nope" is not declared'),
    ],
)
def test_mistakes_get_one_clear_message(project, arguments, status, cause):
    project.write("other = register_worker()")
    assert cause in refusal(project.run(*arguments), status)


def test_options_outrank_the_environment(iii, db, project):
    project.write('iii.register_function("f", str)')
    (project.folder / "other.yaml").write_text("queue_configs: {other: {}}")
    project.env["III_DATABASE_URL"] = f"postgresql:///none?host={project.folder}"
    receipt = iii.enqueue("f", 1, queue="default")
    project.burst("--database-url", db.url, "--config", "other.yaml")
    assert (iii.wait(receipt), db.count("iii.queues")) == ("1", 2)


NOISY = r"""
    import logging

    @iii.function("f")
    def noisy(_):
        Logger().info("two\nlines \x1b[31m", {"set": {1}})
        logging.getLogger("app").warning("from the application")
        raise Reject("bad \x1b[2J\nforged")
"""


def test_json_logs_tie_each_line_to_its_job(iii, project):
    project.write(NOISY)
    receipt = iii.enqueue("f", None, queue="default")
    entries = map(json.loads, project.burst("--log-format", "json").stderr.splitlines())
    own, foreign, failure = (entry for entry in entries if entry.get("job_id") == receipt)
    assert (own["message"], own["data"]) == ("two\nlines \x1b[31m", {"set": "{1}"})
    assert (foreign["logger"], foreign["queue"], foreign["attempt"]) == ("app", "default", 1)
    assert failure["level"] == "error" and "in noisy" in failure["traceback"]


def test_text_logs_keep_users_text_as_text(iii, project):
    project.write(NOISY)
    receipt = iii.enqueue("f", None, queue="default")
    log = project.burst().stderr
    assert f"two\\nlines \\x1b[31m job_id={receipt}" in log
    assert "\x1b" not in log and "\nforged" not in log
