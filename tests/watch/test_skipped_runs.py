"""Random programs end as on stock: if they are healthy, and under `skip` with bad batches."""

import os

import numpy as np
import pytest
import stateful
from support import IS_V1, quick_if

import safesummary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROUNDS = int(os.environ.get("PROGRAMS", 1))
SEEDS = range(len(stateful.WAYS) * ROUNDS)
MODES = ["apply", "skip"]


class Comparison:
    """A program, and what stock makes of it without its bad batches."""

    def __init__(self, program, directory):
        if IS_V1 and program.way != "session":
            pytest.skip("needs TensorFlow 2")
        self.program = program
        self.directory = directory
        self.expected, self.sound_steps = stateful.run(program, False, directory / "stock")

    def assert_same(self, with_bad_ones, **options):
        program = self.program
        safesummary.reset()
        safesummary.install(watch=True, **options)
        home = self.directory / str((with_bad_ones, *options.values()))
        found, steps = stateful.run(program, with_bad_ones, home)
        assert list(found) == list(self.expected)
        close = 2e-4 if "XLA" in program.way else 2e-6  # a watched step may be fused otherwise
        for name, values in self.expected.items():
            np.testing.assert_allclose(
                found[name], values, close, close, err_msg=f"{name}, {program}"
            )
        epochs = self.sound_steps // (program.batches - len(program.faults))
        status = safesummary.status()
        assert steps == (epochs * program.batches if with_bad_ones else self.sound_steps)
        assert status.skipped_updates == steps - self.sound_steps, program
        return status


@quick_if(lambda seed: seed in (0, 5, 9))
@pytest.mark.parametrize("seed", SEEDS)
def test_the_run_is_that_of_stock_without_the_bad_batches(seed, tmp_path):
    program = stateful.generate(seed)
    comparison = Comparison(program, tmp_path)
    # One round has only the time for one healthy run of each program.
    for mode in MODES if ROUNDS > 1 else [MODES[seed % 2]]:
        assert not comparison.assert_same(False, bad_update=mode).findings, program
    findings = comparison.assert_same(True, bad_update="skip").findings
    assert 1 <= len(findings) <= len(set(program.faults.values())) + 1
    for finding in findings:
        assert finding.outcome == "undone", f"{finding.text}, {program}"
        may_be_unknown = program.way == "eager fit" or "repairs gradients" in program.habits
        assert may_be_unknown or finding.origin != "unknown", f"{finding.text}, {program}"


@quick_if(lambda seed: seed == 9)
@pytest.mark.parametrize("seed", SEEDS if ROUNDS > 1 else [4, 5, 6, 8, 9])
def test_under_skip_spikes_it_is_that_of_stock_without_the_outlier(seed, tmp_path):
    program = stateful.with_outlier(stateful.generate(seed))
    status = Comparison(program, tmp_path).assert_same(True, skip_spikes=True)
    assert [each.outcome for each in status.warnings] == ["undone"] and not status.findings
