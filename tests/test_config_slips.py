"""Slips in the file or the URL are read as meant, or refused with their cause."""

from pathlib import Path

import pytest

from iii_pgqueue.config import QueueConfig, load_config, resolve_database_url
from iii_pgqueue.errors import ConfigError


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.setenv("SET", "given")


def load(text, name="iii-config.yaml"):
    Path(name).write_text(text)
    return load_config().queues


def named(value):
    return load(f"queue_configs:\n  q:\n    dead_letter_function: '{value}'")["q"]


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        ("${UNSET:-alerts::dead}", "alerts::dead"),
        ("${UNSET:=a}", "a"),
        ("${EMPTY:-a}", "a"),
        ("${EMPTY:a}", None),
        ("${SET:-a}", "given"),
        ("${SET:?needed}", "given"),
        ("$id", "$id"),
    ],
)
def test_a_variable_is_read_as_a_shell_reads_it(value, meant):
    assert named(value).dead_letter_function == meant


@pytest.mark.parametrize(
    "value",
    ["${UNSET:?why}", "${SET:+a}", "${UNSET:-${SET}}", "$SET", "$(SET)", "${SET", "{{ a }}"],
)
def test_another_form_of_variable_is_refused(value):
    with pytest.raises(ConfigError, match=r"dead_letter_function: .*(\$\{NAME\}|is not set)"):
        named(value)


def test_the_file_may_end_in_yml():
    assert list(load("queue_configs: {q: }\ndatabase_url: dbname=a", "iii-config.yml")) == ["q"]
    assert resolve_database_url() == "dbname=a"
    with pytest.raises(ConfigError, match="keep one"):
        load("")


@pytest.mark.parametrize("name", ["iii_config.yaml", "iii.config.yml", "iii-config.yaml.txt"])
def test_a_misnamed_file_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name} would not be read"):
        load("queue_configs: {q: }", name)


ENGINE = "workers:\n- name: iii-queue\n  config:\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("production:\n  queue_configs: {q: }", "production: queue_configs would be ignored"),
        ("default: &d\n  queue_configs: {q: }", "default: queue_configs would be ignored"),
        ("queue_configs: {q: }\nprod: {queue_configs: {q: }}", "prod: queue_configs would"),
        ("iii: {queues: {q: {concurrency: 1}}}", "iii: queues would be ignored"),
        ("workers:\n- {name: iii-queues, config: {queue_configs: {q: }}}", "entry 1: config"),
        ("queue_configs: {a: }\nb:\n  concurrency: 1", "'b' looks like a queue"),
        ("queue_configs: {a: }\nb:", "'b' looks like a queue"),
        ("s: &s {type: fifo}\nqueue_configs: {a: *s}\nb: *s", "'b' looks like a queue"),
        ("email: {concurrency: 1}", "'email' looks like a queue"),
        ("queue_configs: {a: }\nmax_retries: 9", "'max_retries' is a queue's setting"),
        (ENGINE + "    queue_configs: {a: }\n    b: {type: fifo}", "'b' looks like a queue"),
        (ENGINE + "    queue_configs: {a: }\n  b: {type: fifo}", "'b' looks like a queue"),
        (ENGINE + "    adapter: {config: {mode: fifo}}", "adapter: `mode: fifo`"),
        (ENGINE + "    adapter: {config: {max_attempts: many}}", "adapter: max_attempts"),
        (
            ENGINE + "    queue_configs: {default: }\n    adapter: {config: {max_attempts: 7}}",
            "adapter: max_attempts: .*max_retries: 3",
        ),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_what_would_be_ignored_is_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        load(text)


def test_anchors_and_foreign_sections_are_left_alone():
    text = """
unused: &unused {concurrency: 4}
base: &base
  queue_configs: {q: {concurrency: 2}}
<<: *base
database: {type: postgres, host: h}
loop: &loop [*loop]
"""
    assert load(text) == {"q": QueueConfig("q", concurrency=2)}


def test_the_adapter_sets_the_queue_in_which_subscribers_run():
    adapter = "    adapter: {config: {max_attempts: %d, backoff_ms: %d, mode: concurrent}}\n"
    assert load(ENGINE + adapter % (7, 5)) == {
        "default": QueueConfig("default", max_retries=7, backoff_ms=5)
    }
    assert load(
        ENGINE + adapter % (3, 1000) + "    queue_configs: {default: {max_retries: 9}}"
    ) == {"default": QueueConfig("default", max_retries=9)}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://u:hunter2@h/d?pgbouncer=true", "`pgbouncer`.*remove it"),
        ("postgresql://u:hunter2@h/d?sslmode=require&schema=public", "`schema`.*remove it"),
        ("postgresql+asyncpg://u:hunter2@h/d?ssl=require", "`ssl`.*sslmode=require"),
        ("postgresql://u:hunter2@h/d?ssl=true&connection_limit=1", "`connection_limit`"),
        ("postgresql://u:hunter2@h/d?sslMode=require", "`sslMode`.*did you mean `sslmode`"),
        ("host=h database=d password=hunter2", "`database`"),
        ("postgresql://u:a?hunter2=b@h/d?x=1", "percent-encoded|`x`"),
        ("postgresql://h/d?password=a&hunter2=b", "percent-encoded"),
        ("host=h password=a hunter2=b", "percent-encoded"),
    ],
)
def test_an_unknown_url_parameter_is_named_but_no_password_is(url, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        resolve_database_url(url)
    assert "hunter2" not in str(caught.value)
