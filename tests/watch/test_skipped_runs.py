"""Random programs end as on stock: if they are healthy, and under `skip` with bad batches."""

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

    def assert_as_on_stock(mode, with_bad_ones):
        safesummary.install(watch=True, bad_update=mode)
        found, steps = stateful.run(program, with_bad_ones, tmp_path / f"{mode} {with_bad_ones}")
        assert list(found) == list(expected)
        close = 2e-4 if "XLA" in program.way else 2e-6  # a watched step may be fused otherwise
        for name, values in expected.items():
            np.testing.assert_allclose(
                found[name], values, close, close, err_msg=f"{name}, {program}"
            )
        return steps

    # One round of the ways has only the time for one healthy run of each program.
    for mode in (
        ["apply", "skip"] if len(SEEDS) > len(stateful.WAYS) else [["apply", "skip"][seed % 2]]
    ):
        assert_as_on_stock(mode, with_bad_ones=False)
        assert not (safesummary.status().findings or safesummary.status().skipped_updates), program
    steps = assert_as_on_stock("skip", with_bad_ones=True)
    epochs = sound_steps // (stateful.BATCHES - len(program.faults))
    status = safesummary.status()
    assert steps == epochs * stateful.BATCHES
    assert status.skipped_updates == steps - sound_steps, program
    assert status.findings and len(status.findings) <= len(set(program.faults.values())) + 1
    for finding in status.findings:
        assert finding.text.endswith("training goes on."), f"{finding.text}, {program}"
        may_be_unknown = program.way == "eager fit" or "repairs gradients" in program.habits
        assert may_be_unknown or finding.origin != "unknown", f"{finding.text}, {program}"
