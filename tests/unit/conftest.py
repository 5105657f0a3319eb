"""The tests in this folder take plain data or read the source, and import no TensorFlow."""

import pytest

import safesummary
from safesummary._core import options


@pytest.fixture(autouse=True)
def fresh_state():
    """It stands in for the fixture of `harness.py`, if other tests have loaded that."""
    safesummary.configure(**vars(options.Options()))
    yield
    safesummary.reset()
