"""Under `skip`, random programs end as on stock without their bad batches."""

import os

import numpy as np
import pytest
import stateful
from support import IS_V1, quick_if

import safesummary

SEEDS = range(len(stateful.WAYS) * int(os.environ.get("PROGRAMS", 1)))
QUICK = (0, 5, 9)


@pytest.mark.filterwarnings("ignore::UserWarning")
@quick_if(lambda seed: seed in QUICK)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_run_is_that_of_stock_without_the_bad_batches(seed, tmp_path):
    program = stateful.generate(seed)
    if IS_V1 and program.way != "session":
        pytest.skip("needs TensorFlow 2")
    expected, sound_steps = stateful.run(program, False, tmp_path / "stock")
    safesummary.install(bad_update="skip")
    found, steps = stateful.run(program, True, tmp_path / "skipping")

    assert list(found) == list(expected)
    tolerance = 2e-4 if "XLA" in program.way else 2e-6  # a watched step may be fused otherwise
    for name in expected:
        where = f"{name} of {program}"
        np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance, err_msg=where)
    epochs = sound_steps // (stateful.BATCHES - len(program.faults))
    status = safesummary.status()
    assert steps == epochs * stateful.BATCHES
    assert status.skipped_updates == steps - sound_steps, program
    assert status.findings and len(status.findings) <= len(set(program.faults.values())) + 1
    assert all(finding.text.endswith("training goes on.") for finding in status.findings), program
    assert program.way == "eager fit" or "unknown" not in [x.origin for x in status.findings]
