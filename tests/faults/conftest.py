from contextlib import closing

import pytest

pytest.register_assert_rewrite("faults.rig")

from faults.proxy import Proxy  # noqa: E402
from faults.rig import Rig  # noqa: E402


@pytest.fixture
def rig(project, db):
    return Rig(project, db)


@pytest.fixture
def proxy(project, database_url):
    """Stands between the project's processes and the server. The test itself goes direct."""
    with closing(Proxy(database_url)) as proxy:
        project.env["III_DATABASE_URL"] = proxy.url
        yield proxy
