"""TensorFlow's global switches, each in a process of its own."""

import pytest
import tensorflow as tf
from pages import ROOT
from support import python, succeeded

pytestmark = pytest.mark.slow


@pytest.mark.tf2
@pytest.mark.parametrize("conversion", ["legacy", "all"])
def test_tensorflows_global_switches_change_nothing(conversion, log):
    if (
        "dtype_conversion_mode"
        not in tf.experimental.numpy.experimental_enable_numpy_behavior.__doc__
    ):
        pytest.skip("this TensorFlow has one NumPy behaviour")
    succeeded(python(ROOT / "tests" / "programs" / "switches.py", log.path, conversion))
    for tag in ("eager", "function", "xla", "session"):
        for kind in ("small", "large", "whole", "scalar", "image", "audio")[
            : 4 if tag == "xla" else 6
        ]:
            assert log.counts(f"{tag}/{kind}", 0) == [kind != "whole", 0, 0], (tag, kind)
            assert f"nonfinite/{tag}/{kind}/fraction" in log.tags()
