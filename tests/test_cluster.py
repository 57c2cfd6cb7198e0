import socket
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest

from iii_pgqueue.devdb.cluster import Cluster
from iii_pgqueue.errors import ConfigError, DatabaseUnavailable


def value(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()[0]


def test_it_is_private_and_durable_and_leaves_nothing():
    with Cluster() as cluster:
        url = cluster.create_database("an odd/name")
        assert value(url, "show listen_addresses") == ""
        assert value(url, "show fsync") == "on"
        assert value(url, "show server_encoding") == "UTF8"
        assert cluster.data_dir.parent.stat().st_mode & 0o077 == 0
        with psycopg.connect(url) as connection:
            connection.execute("create table kept as select 7 as n")

        cluster.stop("immediate")
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(url)
        cluster.start()

        assert value(cluster.create_database(template="an odd/name"), "table kept") == 7
    assert not cluster.data_dir.parent.exists()


def test_a_port_and_settings():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Cluster({"cluster_name": "it's ours"}, port=port) as cluster:
        assert value(cluster.url, "select inet_server_port()") == port
        assert value(cluster.url, "show cluster_name") == "it's ours"


def test_a_server_that_does_not_start_says_why():
    cluster = Cluster({"no_such_setting": 1})
    with pytest.raises(DatabaseUnavailable, match="no_such_setting"), cluster:
        pass
    assert not cluster.data_dir.parent.exists()


@pytest.mark.parametrize(("name", "text"), [("III_PG_BIN", "/nowhere"), ("III_PG_VERSION", "9")])
def test_a_bad_choice_of_server_is_refused(monkeypatch, name, text):
    monkeypatch.delenv("III_PG_BIN", raising=False)
    monkeypatch.setenv(name, text)
    with pytest.raises(ConfigError, match=name):
        Cluster()


@pytest.mark.parametrize(("stop", "status"), [("terminate", 0), ("kill", -9)])
def test_dev_serves_a_migrated_database_that_ends_with_it(stop, status, tmp_path):
    (tmp_path / "iii-config.yaml").write_text("queue_configs: {email: {}}")
    command = [sys.executable, "-m", "iii_pgqueue", "dev"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as dev:
        try:
            url = dev.stdout.readline().strip()
            assert value(url, "select count(*) from iii.queues where name = 'email'") == 1
            home = Path(value(url, "show data_directory")).parent
            server = psycopg.connect(url)
        finally:
            getattr(dev, stop)()
    assert dev.returncode == status
    while home.exists():
        time.sleep(0.02)
    with pytest.raises(psycopg.OperationalError):
        server.execute("select 1")
