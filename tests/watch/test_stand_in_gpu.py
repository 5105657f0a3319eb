"""On the stand-in GPU, `watch` copies no weight to the host, and still finds the culprit."""

import pytest
from support import python, succeeded

PROGRAM = """
import sys
from benchmarks import standin
try:
    count = standin.plug_in()
except standin.Unavailable as error:
    sys.exit(print("unavailable:", error))
import keras, numpy as np, tensorflow as tf, safesummary
from benchmarks.watch import stepper

safesummary.install(watch=True)
for jit in (False, True):
    network, batch = keras.Sequential([keras.Input([99]), keras.layers.Dense(10)]), tf.ones([2, 99])
    step = stepper(network, batch, jit)
    step()
    found = count(lambda: [step() for _ in range(10)])
    assert found.downloaded_bytes < 10 * 1000, found
    assert found.waits <= (0 if jit else 3 * 10), found
    stepper(network, batch * [[1], [np.nan]], jit)()
    assert "has NaN in row 1" in safesummary.status().findings[jit].text
"""


@pytest.mark.slow
@pytest.mark.tf2
def test_a_healthy_step_waits_only_without_xla_and_copies_no_weight():
    output = succeeded(python("-c", PROGRAM)).stdout
    if "unavailable" in output:
        pytest.skip(output.strip())
