"""The worker's log beside the application's own set-up: each record once, with its job."""

import json

import pytest

HANDLER = """
@iii.function("boom")
def boom(_):
    logging.getLogger("shop").warning("APP-" + "LINE", extra={"queue": "the application's own"})
    raise ValueError("BOOM")
"""
DIED = "moved to the dead letters"
SET_UPS = {
    "dictConfig": """
logging.config.dictConfig({"version": 1, "root": {"level": "INFO", "handlers": ["h"]},
                           "handlers": {"h": {"class": "logging.StreamHandler"}}})""",
    "file": 'logging.basicConfig(filename="app.log")',
    "file, in the lifespan": """
@iii.lifespan
def set_up():
    yield logging.basicConfig(filename="app.log")""",
    "a format with the job's id": """
logging.basicConfig(filename="app.log", format="[%(job_id)s] %(message)s")""",
    "a named logger": 'logging.getLogger("shop").addHandler(logging.StreamHandler())',
    "a library's null handler": 'logging.getLogger("shop").addHandler(logging.NullHandler())',
    "queue": """
records = queue.Queue()
listener = logging.handlers.QueueListener(records, logging.FileHandler("app.log"))
listener.start()
atexit.register(listener.stop)
logging.getLogger().addHandler(logging.handlers.QueueHandler(records))""",
}


def fail_a_job(project, db, set_up, *arguments):
    """Returns its receipt, and the lines of standard error and of the application's file."""
    db.declare(default={"max_retries": 1})
    project.write(f"import atexit, logging.config, logging.handlers, queue\n{set_up}\n{HANDLER}")
    receipt = db.value("select iii.enqueue('default', 'boom', '0')::text")
    errors, file = project.burst(*arguments).stderr, project.folder / "app.log"
    return receipt, errors.splitlines(), file.read_text().splitlines() if file.exists() else []


@pytest.mark.parametrize("name", SET_UPS)
def test_each_record_is_logged_once_with_its_job(project, db, name):
    receipt, errors, file = fail_a_job(project, db, SET_UPS[name])
    for text in (DIED, "APP-LINE"):
        (line,) = (line for line in errors + file if text in line)
        assert receipt in line
        assert (line in file) == ("app.log" in SET_UPS[name])
    assert "--- Logging error ---" not in errors


def test_the_applications_format_is_kept_and_our_messages_still_name_the_job(project, db):
    receipt, errors, _ = fail_a_job(project, db, 'logging.basicConfig(format="<%(message)s>")')
    assert "<APP-LINE>" in errors
    assert f"<ValueError: BOOM; {DIED} job_id={receipt} function_id=boom>" in errors


def test_the_command_lines_format_and_level_outrank_the_applications(project, db):
    set_up = 'logging.basicConfig(format="<%(message)s>", level="DEBUG")'
    receipt, errors, _ = fail_a_job(project, db, set_up, "--log-format=json", "--log-level=warning")
    assert [(record["message"], record["job_id"]) for record in map(json.loads, errors)] == [
        ("APP-LINE", receipt),
        (f"ValueError: BOOM; {DIED}", receipt),
    ]
