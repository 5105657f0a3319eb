import pytest

import safesummary


@pytest.fixture
def watch_on(fresh_state):
    safesummary.install(watch=True)
