"""Every test gets its own database, on one real server for each pytest process."""

import compileall
import uuid
from contextlib import closing

import pytest

import iii_pgqueue
from iii_pgqueue import register_worker
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster
from support import Database, Project


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package.
    compileall.compile_dir(iii_pgqueue.__path__[0], quiet=1)


@pytest.fixture(autouse=True)
def _no_ambient_database(monkeypatch):
    """Keep tests away from the developer's own database and configuration."""
    for name in ("III_DATABASE_URL", "DATABASE_URL", "III_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def cluster():
    # A test that crashes the server needs a Cluster of its own, where fsync is on.
    with Cluster({"fsync": "off", "max_connections": 200}) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def migrated_template(cluster):
    migrate(cluster.create_database("migrated"))
    return "migrated"


@pytest.fixture
def database_url(cluster, migrated_template):
    yield from _database(cluster, migrated_template)


@pytest.fixture
def empty_database_url(cluster):
    yield from _database(cluster, "template0")


def _database(cluster, template):
    name = f"test_{uuid.uuid4().hex}"
    yield cluster.create_database(name, template)
    cluster.drop_database(name)


@pytest.fixture
def db(database_url):
    return Database(database_url)


@pytest.fixture
def iii(database_url, tmp_path, monkeypatch):
    """A client, in a folder that has no configuration file."""
    monkeypatch.chdir(tmp_path)
    client = register_worker(database_url)
    yield client
    client.shutdown(grace=0)


@pytest.fixture
def project(database_url, tmp_path):
    with closing(Project(tmp_path, database_url)) as project:
        yield project


@pytest.fixture(params=["standard", "fifo"])
def kind(request):
    """A queue's settings, once for each type. Payloads must have `g`."""
    return {"type": "fifo", "message_group_field": "g"} if request.param == "fifo" else {}
