"""Each planted cause, in each way of training: watch names the place, or stays silent."""

import inspect
import re
import warnings

import causes
import numpy as np
import pytest
import tensorflow as tf
from causes import CAUSES, MARKS, MODES, squared_error
from support import IS_V1, quick_if

import safesummary


@quick_if(lambda mode, name: mode in ("function", "session") or name in ("label", "sqrt"))
@pytest.mark.parametrize("name", CAUSES)
@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=MARKS.get(mode, pytest.mark.tf2)) for mode in MODES]
)
def test_it_names_the_planted_cause_or_stays_silent(mode, name, said):
    cause = CAUSES[name]
    safesummary.install(watch=True)
    MODES[mode](cause)
    status = safesummary.status()
    if not cause.expected:
        assert (status.findings, status.nonfinite, said()) == ((), {}, [])
        return

    (finding,) = status.findings
    origin, culprit, words = cause.expected
    if origin == "batch" and mode == "estimator":
        culprit = f"component {'xy'.index(culprit)} of IteratorGetNext"
    assert (finding.origin, finding.culprit) == (origin, culprit), finding.text
    assert words in finding.text and finding.text.count("\n") < 12
    assert not [line for line in said() if "'watch'" in line]
    assert finding.update == (4 if name == "rate" else 3)
    is_fit = "fit" in mode or mode == "mirrored"
    assert (finding.epoch, finding.batch) == ((1, finding.update) if is_fit else (None, None))
    if origin != "batch":
        lines, first = inspect.getsourcelines(squared_error if name == "rate" else cause.op)
        assert (finding.file, finding.line) == (causes.__file__, first + 1)
        assert f"causes.py:{first + 1}  {lines[1].strip()}\n" in finding.text
        assert name == "rate" or re.search("in (layer|scope) 'planted'", finding.text)
        assert ("too high" in finding.text) == (name == "rate")


@quick_if(lambda mode: mode in ("function", "eager", "session"))
@pytest.mark.parametrize("mode", ["session"] if IS_V1 else list(MODES)[:-1])
def test_the_weights_are_those_of_stock_to_the_bit(mode):
    stock = MODES[mode](CAUSES["scaling"])
    safesummary.install(watch=True)
    assert MODES[mode](CAUSES["scaling"])[0].tobytes() == stock[0].tobytes()


@pytest.fixture
def policy():
    yield tf.keras.mixed_precision.set_global_policy
    tf.keras.mixed_precision.set_global_policy("float32")


@pytest.mark.tf2
@quick_if(lambda dtype, mode, name: name == "0/0" and mode != "XLA")
@pytest.mark.parametrize("name", ["input", "log", "0/0", "sqrt", "exp"])
@pytest.mark.parametrize("mode", ["function", "XLA", "eager"])
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16", "float64"])
def test_it_names_the_cause_under_each_float_type(dtype, mode, name, policy):
    policy(dtype)
    safesummary.install(watch=True)
    cause = CAUSES[name]

    def scaled(h, gate):
        return tf.cast(0.5 * cause.op(h, gate), tf.float32)  # the 0.5 is a scalar of that type

    MODES[mode](cause._replace(op=scaled))
    (finding,) = safesummary.status().findings
    origin, culprit, words = cause.expected
    assert (finding.update, finding.origin, finding.culprit) == (3, origin, culprit), finding.text
    assert words.replace("float32", dtype.replace("mixed_", "")) in finding.text


@pytest.mark.parametrize("mode", ["session"] if IS_V1 else ["function", "eager", "session"])
def test_numpy_gives_no_warning_of_ours_however_strict_it_is(mode):
    safesummary.install(watch=True)
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error", RuntimeWarning)
        MODES[mode](CAUSES["0/0"])
        assert safesummary.status().findings[0].culprit == "RealDiv"
