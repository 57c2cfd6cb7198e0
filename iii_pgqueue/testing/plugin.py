"""The pytest fixtures. Every pytest run loads this, so each imports what it needs late."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from iii_pgqueue.devdb.cluster import Cluster

_TEMPLATE = "iii_template"
_DATABASE = "iii_test"


@pytest.fixture(scope="session")
def _iii_cluster() -> Iterator[Cluster]:
    from iii_pgqueue.db.migrate import migrate
    from iii_pgqueue.devdb.cluster import Cluster

    with Cluster({"fsync": "off"}) as cluster:
        migrate(cluster.create_database(_TEMPLATE))
        yield cluster


@pytest.fixture
def iii_database_url(_iii_cluster: Cluster, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """A new database with the schema and your queues, on a private server.

    It is also `$III_DATABASE_URL`. The URL is the same in each test, so a client that was made on
    import goes on working.
    """
    from iii_pgqueue.config import load_config
    from iii_pgqueue.db.migrate import migrate

    url = _iii_cluster.create_database(_DATABASE, _TEMPLATE)
    try:
        migrate(url, load_config())
        monkeypatch.setenv("III_DATABASE_URL", url)
        yield url
    finally:
        _iii_cluster.drop_database(_DATABASE)
