from contextlib import closing

import pytest
from framework_support import Relay


@pytest.fixture
def relay(database_url):
    with closing(Relay(database_url)) as relay:
        yield relay
