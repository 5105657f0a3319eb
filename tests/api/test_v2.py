"""`import safesummary as summary` against `tf.summary`."""

import inspect
import logging

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN, TF2_MODES, in_mode, python, record, succeeded

import safesummary
from safesummary._measure import reduce as _reduce

pytestmark = pytest.mark.tf2

NOISE = np.random.RandomState(0).rand(4, 5, 6, 3).astype(np.float32)
CALLS = {
    "scalar": lambda s: s.scalar("x", 1.5, 3, description="**about**"),
    "scalar of an int": lambda s: s.scalar("x", tf.constant(7, tf.int64), step=3),
    "histogram": lambda s: s.histogram("x", [1, 2, 2.5], 3, buckets=4, description="about"),
    "image": lambda s: s.image("x", NOISE, 3, max_outputs=2),
    "image of bytes": lambda s: s.image("x", tf.ones([1, 2, 2, 2], tf.uint8), 3),
    "no images": lambda s: s.image("x", tf.ones([0, 2, 2, 1]), 3),
    "audio": lambda s: s.audio("x", NOISE[..., 0], 8000, 3),
    "text": lambda s: s.text("x", [["a", "b"]], 3, "about"),
    "write": lambda s: s.write("exact tag", lambda: tf.range(3), 3),
    "raw": lambda s: s.experimental.write_raw_pb(b"\n\x08\n\x01x\x15\x00\x00\x80?", 3),
    "odd name": lambda s: s.scalar("dense/kernel:0 (é)", 1, 3),
    "trailing slash": lambda s: s.scalar("a/", 1, 3),
    "leading slash": lambda s: s.scalar("/a", 1, 3),
}


def test_every_name_of_stock_is_there_with_its_parameters():
    for stock, ours in (
        (tf.summary, safesummary),
        (tf.summary.experimental, safesummary.experimental),
    ):
        for name in (name for name in dir(stock) if not name.startswith("_")):
            assert name in dir(ours)
            if inspect.isfunction(getattr(stock, name)):
                expected, found = (
                    [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
                    for f in (getattr(stock, name), getattr(ours, name))
                )
                if name == "create_file_writer" and tf.__version__.startswith("2.10."):
                    expected.append(("experimental_mesh", None))  # it came in a later version
                assert found == expected, name


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("case", CALLS)
def test_clean_calls_write_and_return_what_stock_does(case, mode, log, stock_log, said):
    def body(summary):
        with tf.name_scope("outer"):
            return CALLS[case](summary), CALLS[case](summary)

    ours = record(log, mode, lambda: body(safesummary))
    stock = record(stock_log, mode, lambda: body(tf.summary))
    assert log.own_bytes() == stock_log.own_bytes() != []
    assert [(x.dtype, bool(x)) for x in ours] == [(x.dtype, bool(x)) for x in stock]
    assert said() == []


@pytest.mark.parametrize("mode", TF2_MODES)
def test_the_default_step_and_record_if_are_obeyed(mode, log):
    step = tf.Variable(0, dtype=tf.int64)

    def body():
        with safesummary.record_if(lambda: step % 2 == 0):
            return safesummary.histogram("h", [1.0, NAN])

    function, results = in_mode(mode, body), []
    with safesummary.create_file_writer(log.path).as_default(step):
        for number in range(5):
            step.assign(number)
            results.append(bool(function()))
    assert results == [True, False, True, False, True]
    assert log.steps("h") == log.steps("nonfinite/h/nan") == [0, 2, 4]


def test_nothing_is_reduced_when_nothing_is_recorded(log, monkeypatch):
    monkeypatch.delattr(_reduce, "binned")
    assert not safesummary.histogram("h", [1.0], 0)
    with safesummary.create_file_writer(log.path).as_default(), safesummary.record_if(False):
        assert not safesummary.histogram("h", [1.0], 0)


def test_in_a_graph_the_reduction_is_inside_the_recording_branch(log):
    @tf.function
    def body(x, on):
        with safesummary.record_if(on):
            safesummary.histogram("h", x, 0)

    with safesummary.create_file_writer(log.path).as_default():
        graph = body.get_concrete_function(tf.zeros([9]), tf.constant(False)).graph
    assert [op.type for op in graph.inputs[0].consumers()] == ["If"]


@pytest.mark.parametrize("mode", TF2_MODES)
def test_nonfinite_values_are_counted_and_said_once(mode, log, said):
    rows = [[1, 2, 3, 4], [1, NAN, INF, INF], [NAN, NAN, NAN, -INF], [1, 2, 3, 4]]
    inputs = [
        (tf.constant(row, tf.float32), tf.constant(i, tf.int64)) for i, row in enumerate(rows)
    ]
    body = in_mode(mode, lambda x, step: safesummary.histogram("h", x, step), *inputs[0])
    with safesummary.create_file_writer(log.path).as_default():
        for pair in inputs:
            body(*pair)
    assert log.steps("h") == [0, 1, 3]
    assert log.fractions("h") == {0: 0, 1: 0.75, 2: 1, 3: 0}
    assert log.steps("nonfinite/h/nan") == [1, 2]
    assert (log.counts("h", 1), log.counts("h", 2)) == ([1, 2, 0], [3, 0, 1])
    assert said() == [
        f"safesummary: 'h' is not finite at step 1 in {log.path}: 1 NaN, 2 +Inf and 0 -Inf "
        "out of 4; left them out of the histogram. See nonfinite/h/fraction"
    ]
    assert safesummary.status() == safesummary.Status({"h": (1, 2, 2, 4, 2, 1)}, {})


@pytest.mark.parametrize("mode", TF2_MODES)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("value, counts", [(NAN, [1, 0, 0]), (-INF, [0, 0, 1]), (1e300, [0, 1, 0])])
def test_a_scalar_is_judged_as_it_would_be_stored(mode, keep, value, counts, log, stock_log):
    safesummary.configure(keep_nonfinite_scalars=keep)
    record(log, mode, lambda x: safesummary.scalar("s", x, 2), np.float64(value))
    record(stock_log, "eager", lambda x: tf.summary.scalar("s", x, 2), np.float64(value))
    assert not np.isfinite(stock_log["s"][2])
    np.testing.assert_equal(log["s"], stock_log["s"] if keep else {})
    assert log.fractions("s") == {2: 1} and log.counts("s", 2) == counts


@pytest.mark.parametrize("mode", ["eager", "function", "unknown shape"])
def test_nonfinite_pixels_and_samples_are_counted(mode, log, said):
    def body(x):
        safesummary.image("image", tf.reshape(x, [1, 2, 2, 1]), 0)
        safesummary.audio("audio", tf.reshape(x, [1, 4, 1]), 8000, 0)

    record(log, mode, body, [0.5, NAN, INF, 1])
    assert log.steps("image") == log.steps("audio") == [0]
    assert log.counts("image", 0) == log.counts("audio", 0) == [1, 1, 0]
    assert len(said()) == 2


@pytest.mark.parametrize("mode", TF2_MODES)
def test_the_fraction_can_be_left_out_of_clean_runs(mode, log):
    safesummary.configure(fraction="nonfinite")
    record(log, mode, lambda x: safesummary.histogram("h", x, 0), [1.0])
    assert log.tags() == {"h"}
    record(log, mode, lambda x: safesummary.histogram("h", x, 1), [1.0, NAN])
    assert log.fractions("h") == {1: 0.5}


def test_disabled_it_is_stock(log, said):
    safesummary.configure(disable=True)
    record(log, "eager", lambda: safesummary.histogram("h", [1.0, NAN], 0))
    assert log.tags() == {"h"} and np.isnan(log["h"][0]).any() and said() == []


def test_warnings_reach_the_programs_log_handlers(log, tmp_path, request):
    handler = logging.FileHandler(tmp_path / "train.log")
    logging.getLogger().addHandler(handler)
    request.addfinalizer(lambda: logging.getLogger().removeHandler(handler))
    record(log, "eager", lambda: safesummary.scalar("loss", NAN, 0))
    assert "safesummary: 'loss' is not finite" in (tmp_path / "train.log").read_text()


@pytest.mark.slow
def test_it_needs_no_tensorboard_and_ends_with_a_digest(log):
    source = f"""
import sys; sys.modules["tensorboard"] = None
import safesummary as summary
assert "tensorflow" not in sys.modules and "numpy" not in sys.modules
writer = summary.create_file_writer({log.path!r})
writer.set_as_default()
summary.histogram("h", [1.0, float("nan")], 5)
summary.scalar("s", None, 5)
"""
    lines = succeeded(python("-c", source)).stderr.splitlines()
    assert lines[-2].startswith("safesummary: this run logged non-finite values: 'h' at step 5.")
    assert lines[-1] == "safesummary: this run dropped 1 of its summaries (data: 1)."
    assert log.fractions("h") == {5: 0.5}  # flushed at exit
