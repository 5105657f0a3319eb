"""A TensorFlow that is too old or too new."""

import pytest

from safesummary._core import versions


@pytest.mark.parametrize("version", ["1.15.5", "2.10.1", "2.22.0rc1", "1.14.0", "2.4.4"])
def test_an_unsupported_tensorflow_gets_one_message(version, said):
    supported = version not in ("1.14.0", "2.4.4")
    assert versions.check(version) == versions.check(version) == supported
    message = (
        f"safesummary: TensorFlow {version} is not supported (1.15, and 2.10 and later, are): "
        "the TF2 summary API runs as stock's, unprotected, and only the graph API is protected."
    )
    assert said() == ([] if supported else [message])


def test_a_tensorflow_3_gets_one_message_and_is_still_protected(said):
    assert versions.check("3.0.0") and versions.check("3.0.0")
    assert said() == [
        "safesummary: this release was not tested with TensorFlow 3.0.0. It treats it as "
        "TensorFlow 2, and names any part that it has to leave unprotected."
    ]
