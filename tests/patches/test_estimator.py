"""`estimator_nan_loss`."""

import runpy

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import IS_V1, NAN, needs_estimator, v1

import safesummary

pytestmark = [needs_estimator, pytest.mark.lenient]


@pytest.mark.parametrize("policy", ["raise", "stop", "continue"])
def test_the_summaries_and_the_explanation_come_first(policy, log, said):
    program = runpy.run_path(str(ROOT / "tests" / "programs" / "with_estimator.py"))
    safesummary.install(estimator_nan_loss=policy)
    estimator = program["build"](log.path, summary_steps=1000)
    if policy == "raise":
        with pytest.raises(v1.train.NanLossDuringTrainingError):
            estimator.train(program["batch"], steps=40)
    else:
        estimator.train(program["batch"], steps=40)
        assert (estimator.get_variable_value("global_step") == 40) == (policy == "continue")

    assert log.fractions("squares")[1] == 0 and max(log.fractions("squares").values()) == 1
    (line,) = (line for line in said() if "the loss is NaN" in line)
    assert f"estimator_nan_loss='{policy}'" in line and "'squares' at step" in line
    if policy != "continue":
        assert np.isfinite(tf.train.load_variable(line.split()[-1], "kernel")).all()
    if policy != "raise":
        assert np.isfinite(tf.train.load_variable(log.path + "/last_finite", "kernel")).all()


@pytest.mark.skipif(not IS_V1, reason="tf.contrib left in 2.0")
def test_a_timeseries_regressor_can_stop_cleanly(tmp_path, said):
    series = tf.contrib.timeseries

    def train(name):
        reader = series.NumpyReader({"times": np.arange(40), "values": np.full(40, NAN)})
        regressor = series.ARRegressor(10, 4, 2, 1, model_dir=str(tmp_path / name))
        return regressor.train(series.RandomWindowInputFn(reader, 6, 4), steps=5)

    with pytest.raises((v1.train.NanLossDuringTrainingError, tf.errors.InvalidArgumentError)):
        train("stock")
    safesummary.install(estimator_nan_loss="stop")
    assert train("ours").get_variable_value("global_step") == 1
    assert any("the loss is NaN; stopping" in line and "'loss'" in line for line in said())
