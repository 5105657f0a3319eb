"""When our own machinery breaks, training goes on and the user is told."""

import pytest
import tensorflow as tf
from support import NAN, in_mode, record

import safesummary
from safesummary._live.traced import probe
from safesummary._tf import calls

pytestmark = [pytest.mark.lenient, pytest.mark.swallows]
tf2 = pytest.mark.tf2


@pytest.fixture
def unproven():
    probe.works.cache_clear()
    yield
    probe.works.cache_clear()


@tf2
def test_if_nothing_can_leave_a_function_its_summaries_are_plain_ops(
    unproven, log, said, monkeypatch
):
    monkeypatch.setattr(calls, "when_traced", lambda *_: None)
    record(log, "function", lambda x: safesummary.histogram("h", x, 0), [1.0, NAN])
    assert log.fractions("h") == {0: 0.5} and log["h"][0][:, 2].sum() == 1
    assert said()[0] == (
        "safesummary: summaries cannot leave a tf.function in the usual way on TensorFlow "
        f"{tf.__version__} (a trial summary did not arrive). They are built from plain ops, which "
        "is slower and cannot be done under XLA, and `watch` does not see traced steps."
    )


@tf2
def test_a_batch_that_was_never_built_is_said_and_counted_at_each_call(log, said, monkeypatch):
    assert probe.works()
    monkeypatch.setattr(calls, "when_traced", lambda *_: None)
    function = in_mode("function", lambda: safesummary.scalar("s", 1.0, 0))
    record(log, "eager", lambda: (function(), function()))
    assert safesummary.status().dropped == {"trace": 2}
    assert said() == [
        "safesummary: 's': TensorFlow did not tell us when the trace of its function ended; "
        "skipped it."
    ]


@tf2
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_an_input_that_was_only_half_made_leaves_the_function_callable(
    mode, log, said, monkeypatch
):
    def half_made(graph, key, closure, spec):
        graph.capture_call_time_value(lambda: closure()[0], spec, key)
        raise safesummary._core.guard.Fault("trace", "it broke")

    assert probe.works()
    monkeypatch.setattr(calls, "_defer", half_made)
    assert record(log, mode, lambda x: (safesummary.scalar("s", x, 0), x + 1)[1], 1.0) == 2
    assert safesummary.status().dropped == {"trace": 1} and len(said()) == 1
