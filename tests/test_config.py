import random
from dataclasses import asdict
from pathlib import Path

import psycopg
import pytest
import yaml

from iii_pgqueue.config import Config, QueueConfig, load_config, redact, resolve_database_url
from iii_pgqueue.errors import ConfigError


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text):
    Path("iii-config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config().queues


def test_the_sample_file_needs_no_environment():
    queues = load_config(Path(__file__).parent.parent / "iii-config.yaml").queues
    assert queues == {
        "email": QueueConfig("email", concurrency=20),
        "payment": QueueConfig(
            "payment", "fifo", "account_id", max_retries=5, backoff_ms=500, on_dead_letter="hold"
        ),
    }


def test_which_file_is_read(monkeypatch):
    assert load_config() == Config()
    for name in ("iii-config", "env", "named"):
        Path(f"{name}.yaml").write_text(f"queue_configs: [name: {name}]")
    assert list(load_config().queues) == ["iii-config"]
    monkeypatch.setenv("III_CONFIG", "env.yaml")
    assert list(load_config().queues) == ["env"]
    assert load_config("named.yaml").source == "named.yaml"
    with pytest.raises(ConfigError, match=r"absent\.yaml: .*No such file"):
        load_config("absent.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_loads_as_meant(encoding):
    text = """
shared: &shared {concurrency: "5", max_retries: 010}
queue_configs:
  on: {<<: *shared, type: FIFO, max_retries: 1}
  2024: *shared
  no: {timeout_ms: null, rate_limit: 600 / Minute}
  bare:
"""
    assert load(text.replace("\n", "\r\n").encode(encoding)) == {
        "on": QueueConfig("on", "fifo", concurrency=5, max_retries=1),
        "2024": QueueConfig("2024", concurrency=5, max_retries=10),
        "no": QueueConfig("no", timeout_ms=None, rate_limit="600/min"),
        "bare": QueueConfig("bare"),
    }


@pytest.mark.parametrize(
    "entry",
    [
        "workers:\n- name: iii-http\n  config:\n    port: ${UNSET}\n- name: iii-queue",
        "workers:\n- name: queue",
        "port: 49134\nmodules:\n- class: modules::queue::QueueModule",
    ],
)
def test_engine_files_load_unchanged(entry):
    text = """
  config:
    adapter:
      name: ${UNSET}
    queue_configs:
    - name: pay
      fifo: true
      message_group_field: id
      redeliver_on_engine_restart: true
      priority_field: rank
      max_priority: 9
"""
    expected = QueueConfig("pay", "fifo", "id", priority_field="rank", max_priority=9)
    assert load(entry + text) == {"pay": expected}


def test_a_standard_queue_takes_the_group_keys():
    text = "queue_configs: {q: {message_group_field: id, group_rate_limit: 5 / Sec}}"
    assert load(text) == {"q": QueueConfig("q", message_group_field="id", group_rate_limit="5/s")}


def test_variables_expand(monkeypatch):
    monkeypatch.setenv("SLOTS", "7")
    settings = {"concurrency": "${SLOTS:1}", "backoff_ms": "${UNSET:5}", "timeout_ms": "${UNSET:}"}
    assert load_config({"queue_configs": {"q": settings}}).queues == {
        "q": QueueConfig("q", concurrency=7, backoff_ms=5, timeout_ms=None)
    }


def test_any_valid_queue_survives_yaml():
    rng = random.Random(1)
    for _ in range(100):
        queue = QueueConfig(
            name="".join(rng.choices("on0 '\"%:#🙂\\", k=rng.randint(1, 100))) + "q",
            concurrency=rng.randint(1, 2**31 - 1),
            backoff_multiplier=rng.uniform(1, 10),
            timeout_ms=rng.choice([None, rng.randint(1, 3 * 10**12)]),
        )
        assert load(yaml.safe_dump({"queue_configs": [asdict(queue)]})) == {queue.name: queue}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("max_retrys: 3", "'max_retrys'; did you mean 'max_retries'"),
        ("type: fiffo", "type: .*did you mean 'fifo'"),
        ("concurrency: 0", "concurrency: .*from 1"),
        ("concurrency: 2147483648", "concurrency: .*to 2147483647"),
        ("concurrency: 1.5", "whole number"),
        ("concurrency: true", "whole number"),
        ("concurrency: null", "not null"),
        ("backoff_ms: 1.000", "whole number"),
        ("backoff_multiplier: nan", "backoff_multiplier"),
        ("timeout_ms: 9999999999999", "timeout_ms"),
        ("rate_limit: 0/s", "100/s"),
        ("rate_limit: 5/day", "100/s"),
        ("fifo: true, type: standard", "contradicts"),
        ("on_dead_letter: hold", "type: fifo"),
        ("concurrency: '${UNSET}'", "concurrency: .*UNSET is not set"),
        (r'priority_field: "a\0"', "NUL"),
        (f"priority_field: {'é' * 257}", "512 bytes"),
    ],
)
def test_a_bad_setting_names_the_file_queue_and_cause(setting, cause):
    with pytest.raises(ConfigError, match=rf"^iii-config\.yaml: queue 'q': .*{cause}"):
        load(f"queue_configs: {{q: {{{setting}}}}}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("queue_config: {}", "did you mean 'queue_configs'"),
        ("queues: {}", "did you mean 'queue_configs'"),
        ("queue_configs:\n  q:\n  q:", "duplicate key 'q', on lines 2 and 3"),
        ("queue_configs: {q: {type: fifo, type: fifo}}", "q: duplicate key 'type'"),
        ("queue_configs: [name: q, name: q]", "declared twice"),
        ("queue_configs: [concurrency: 1]", "no `name:`"),
        ("queue_configs:\nemail: {concurrency: 1}", "indent 'email'"),
        ("queue_configs:\n  q:\n  concurrency: 1", "indented settings"),
        ("- a list", "top level"),
        ("database_url: 'postgresql://u:hunter2@h", "line 1.*not valid YAML"),
        (b"# caf\xe9 au lait", "UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(text, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_the_first_source_of_a_url_wins_and_later_ones_are_not_read(monkeypatch):
    with pytest.raises(ConfigError, match="no database"):
        resolve_database_url()
    monkeypatch.setenv("DATABASE_URL", "postgres:///last")
    assert resolve_database_url() == "postgresql:///last"
    assert resolve_database_url(None, {"database_url": "dbname=file"}) == "dbname=file"
    monkeypatch.setenv("III_DATABASE_URL", "postgresql:///env")
    assert resolve_database_url(None, "absent.yaml") == "postgresql:///env"
    assert resolve_database_url("postgresql:///named", "absent.yaml") == "postgresql:///named"
    with pytest.raises(ConfigError, match="empty"):
        resolve_database_url("")


def test_a_sqlalchemy_url_with_an_encoded_password_connects(cluster):
    url = cluster.url.replace("postgresql://postgres@", "postgresql+psycopg://postgres:p%40ss@")
    with psycopg.connect(resolve_database_url(url)) as connection:
        assert connection.info.password == "p@ss"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hunter2@[::1/db",
        "postgresql://u:a@hunter2@h/db",
        "postgresql://u:1/hunter2@h/db",
        "postgresql://u:hunter2%zz@h/db",
        "postgresql://u:hunter2",
        "postgresql:/u:hunter2@h/db",
        "mysql://u:hunter2@h/db",
        "ws://u:hunter2@h",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="postgresql://") as caught:
        resolve_database_url(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["postgresql://u:a%20b@h/d", "postgresql://h?password=a%20b&user=u", "password='a b'"]
)
def test_redact(url):
    assert redact("refused: a b", url) == "refused: ***"
