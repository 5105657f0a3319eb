"""The options, from arguments and from the environment."""

import pytest

import safesummary
from safesummary._core import options as _options


def test_a_wrong_option_fails_at_once_and_changes_nothing():
    before = _options.current()
    with pytest.raises(ValueError, match="unknown option stritc; use one of strict, fraction"):
        safesummary.install(disable=True, stritc=True)
    with pytest.raises(ValueError, match="strict must be True or False, not 'yes'"):
        safesummary.configure(strict="yes")
    assert _options.current() == before
