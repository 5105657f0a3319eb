"""`import safesummary.v1 as summary` against `tf.compat.v1.summary`."""

import contextlib
import functools
import inspect
import os
import signal

import numpy as np
import pytest
import tensorflow as tf
import tensors
from hypothesis import given, settings
from support import (
    INF,
    IS_V1,
    NAN,
    finite_part,
    kinds_in,
    parse,
    python,
    quick_if,
    record,
    run_v1,
    succeeded,
    v1,
)
from tensorflow.python.ops import gen_logging_ops

import safesummary
import safesummary.v1 as summary
from safesummary._measure import reduce as _reduce
from safesummary._measure.kernels import V1_LIMITS

SMALL, LARGE = _reduce.CPU_BLOCKS[0], _reduce.CPU_BLOCKS[-1]
BFLOAT16 = np.float32 if IS_V1 else tf.bfloat16.as_numpy_dtype


@pytest.fixture(params=[None, pytest.param("/gpu:0", marks=pytest.mark.gpu)], ids=["host", "gpu"])
def run(request):
    """`run_v1` on the host, and with its inputs pinned to a GPU."""
    return functools.partial(run_v1, device=request.param)


@contextlib.contextmanager
def histograms(dtype, shape, device=None):
    """Gives a function that checks an array. Building takes most of the time, so it is shared."""
    with tf.Graph().as_default(), v1.Session(config=device and v1.ConfigProto()) as session:
        with tf.device(device or ""):
            x = v1.placeholder(dtype, shape)
        wide = v1.placeholder(tf.float64, [None])
        ours = summary.histogram("h", x)
        stock = gen_logging_ops.histogram_summary("h", wide)
        yield functools.partial(
            check_against_stock,
            ours=lambda a: ours.eval({x: a}, session),
            stock=lambda a: stock.eval({wide: a}, session),
        )


def check_against_stock(array, ours, stock):
    found, exact = parse(ours(array)), array.size < SMALL
    finite = finite_part(array).astype(np.float64)
    if finite.size or not array.size:
        expected = parse(stock(finite))["h"]
        if not exact:
            assert found["h"].sum == pytest.approx(expected.sum, abs=1e-9 * np.abs(finite).sum())
            assert found["h"].sum_squares == pytest.approx(expected.sum_squares)
            found["h"].sum, found["h"].sum_squares = expected.sum, expected.sum_squares
        assert found["h"] == expected
    else:
        assert "h" not in found
    counts = [found.get(f"nonfinite/h/{kind}", 0) for kind in ("nan", "posinf", "neginf")]
    assert counts == kinds_in(array)
    assert found["nonfinite/h/fraction"] == np.float32(sum(counts) / max(array.size, 1))


@quick_if(lambda dtype, shape: dtype in (np.float32, np.int32))
@pytest.mark.parametrize(
    "dtype, shape",
    [
        (np.float16, (2, 3, 50)),
        (BFLOAT16, (2000,)),
        (np.float32, ()),
        (np.float64, (2000,)),
        (np.int32, (3, 0)),
        (np.int64, (7,)),
        (np.bool_, (4, 5)),
        (BFLOAT16, (SMALL,)),
        (np.float64, (LARGE + 77,)),
        (np.uint8, (3, SMALL - 1)),
        (np.float32, None),
        (np.int32, None),
    ],
)
def test_a_histogram_is_stocks_histogram_of_the_finite_values(dtype, shape):
    """That of a large tensor may differ in the rounding of its sums."""
    shapes = [*tensors.SMALL_SHAPES, (SMALL,), (LARGE + 77,)] if shape is None else [shape]
    with histograms(dtype, shape) as check:

        @settings(max_examples=30 if shape is None else 8)
        @given(tensors.arrays(shapes, [dtype]))
        def check_each(array):
            check(array)

        check_each()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
@pytest.mark.parametrize("size", [7, _reduce.GPU_BLOCKS[0] + 1])
def test_the_histogram_of_a_tensor_that_is_pinned_to_a_gpu_is_stocks(dtype, size):
    array = (np.arange(size) % 100).astype(dtype)
    array[1] = NAN if "float" in dtype else 1
    with histograms(dtype, [size], "/gpu:0") as check:
        check(array)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_on_and_beside_every_limit_fall_where_stock_puts_them(dtype):
    limits = V1_LIMITS[1:-1].astype(dtype)
    limits = limits[limits != 0]
    beside = [np.nextafter(limits, dtype(side)) for side in (INF, -INF)]
    array = np.resize(np.concatenate([limits, *beside, dtype([0, -0.0, 1e30, -1e30])]), SMALL)
    with histograms(dtype, [SMALL]) as check:
        check(array)


@pytest.mark.parametrize("size", [2, SMALL])
def test_the_extremes_of_float64_are_counted(run, size):
    top = np.finfo(np.float64).max
    histogram = parse(run(lambda x: summary.histogram("h", x), np.resize([top, -top], size)))["h"]
    assert histogram.num == sum(histogram.bucket) == size


@pytest.mark.parametrize("known_shapes", [True, False])
@pytest.mark.slow
def test_large_histograms_of_several_dtypes_share_a_graph(known_shapes):
    def build(*tensors):
        return summary.merge([summary.histogram(x.dtype.name, x) for x in tensors])

    names = ["float32", "int32", *(["float16", "float64"] if known_shapes else [])]
    arrays = [np.ones(2 * SMALL, name) for name in names]
    found = parse(run_v1(build, *arrays, known_shapes=known_shapes))
    assert [found[name].num for name in names] == [2 * SMALL] * len(names)


def test_stock_fails_on_what_we_count():
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
        run_v1(lambda x: v1.summary.histogram("h", x), [1, NAN])


def test_every_name_of_stock_is_there_with_its_parameters():
    for name in (name for name in dir(v1.summary) if not name.startswith("_")):
        stock, ours = getattr(v1.summary, name), getattr(summary, name)
        if inspect.isfunction(stock) or name == "FileWriter":
            assert list(inspect.signature(ours).parameters) == list(
                inspect.signature(stock).parameters
            )
    assert not IS_V1 or safesummary.histogram is summary.histogram


def build_all(api):
    weight = v1.get_variable("dense/kernel", initializer=[1.0, 2.0])
    pixels = tf.ones([2, 3, 3, 1])
    with tf.name_scope("train"):
        tensors = [
            api.histogram(weight.name, weight),
            api.histogram("h", weight, family="family"),
            api.histogram("h", [1, 2], collections=["mine"]),
            api.scalar("loss", weight[0]),
            api.scalar("loss", 2),
            api.image("image", pixels, max_outputs=1),
            api.audio("audio", pixels[..., 0, 0], 8000),
            api.text("text", tf.constant("words")),
        ]
    return tensors, api.merge_all(), api.merge_all("mine"), api.merge(tensors[:2])


def test_tags_tensor_names_collections_and_random_seeds_are_stocks():
    safesummary.configure(fraction="nonfinite")

    def describe(api):
        with tf.Graph().as_default() as graph, v1.Session() as session:
            v1.set_random_seed(1)
            tensors, *merged = build_all(api)
            noise = v1.random_normal([2])
            session.run(v1.global_variables_initializer())
            collected = [x.name for x in graph.get_collection(v1.GraphKeys.SUMMARIES)]
            return [x.name for x in tensors], collected, session.run(merged), list(noise.eval())

    assert describe(summary) == describe(v1.summary)


def test_a_name_that_stock_cleans_to_nothing_is_logged_as_stock_does():
    assert parse(run_v1(lambda: summary.scalar("/", 1.0)))[""] == 1


def test_a_scalar_keeps_its_value_and_comes_before_its_companions(run):
    found = parse(run(lambda x: summary.scalar("loss", x), np.float64(1e300)))
    assert list(found.items()) == [
        ("loss", INF),
        ("nonfinite/loss/fraction", 1),
        ("nonfinite/loss/nan", 0),
        ("nonfinite/loss/posinf", 1),
        ("nonfinite/loss/neginf", 0),
    ]


def test_nonfinite_pixels_and_samples_are_counted(run):
    def build(x):
        summary.image("image", tf.reshape(x, [1, 2, 2, 1]))
        summary.audio("audio", tf.reshape(x, [1, 4]), 8000)
        return summary.merge_all()

    found = parse(run(build, np.float32([0.5, NAN, INF, 1])))
    assert found["nonfinite/image/fraction"] == found["nonfinite/audio/fraction"] == 0.5
    assert {"image/image/0", "audio/audio/0"} <= set(found)


def test_a_session_says_it_once_and_its_writer_knows_the_step(log, said):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        merged, writer = summary.histogram("h", x), summary.FileWriter(log.path, session.graph)
        for step, row in enumerate([[1, 2], [1, NAN], [INF, NAN]]):
            writer.add_summary(session.run(merged, {x: row}), step)
        writer.close()
    assert log.fractions("h") == {0: 0, 1: 0.5, 2: 1} and log.steps("h") == [0, 1]
    assert said() == [
        "safesummary: 'h' is not finite: 1 NaN, 0 +Inf and 0 -Inf out of 2; "
        "left them out of the histogram. See nonfinite/h/fraction"
    ]
    assert safesummary.status().nonfinite == {"h": (1, 2, 2, 2, 1, 0)}


@pytest.mark.parametrize("size", [20_000, 4 * SMALL + 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_variable_may_turn_nan_during_the_same_run(size, dtype):
    config = v1.ConfigProto(inter_op_parallelism_threads=4)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        weight = v1.Variable(np.ones(size, dtype), use_resource=False)
        fetches = summary.histogram("h", weight), v1.assign_add(weight, weight * NAN).op
        for _ in range(150):
            session.run(weight.initializer)
            found = parse(session.run(fetches)[0])
            finite = found["h"].num if "h" in found else 0
            assert finite + found.get("nonfinite/h/nan", 0) == size


def test_summaries_may_sit_in_control_flow_and_beside_gradients(run):
    def build(x):
        square = x * x
        inside = tf.cond(x[0] > 0, lambda: summary.histogram("h", square, []), lambda: "")
        return inside, tf.gradients(square, x)[0], summary.histogram("g", x)

    inside, gradient, _ = run(build, np.float32([1, NAN]))
    assert 0.5 in parse(inside).values() and gradient[0] == 2


@pytest.mark.parametrize("repeats", [1, SMALL])
def test_stats_work_in_a_session(run, repeats):
    array = np.tile(np.float32([1, 3, NAN, -INF]), repeats)
    found = run(safesummary.stats, array, known_shapes=False)
    assert tuple(found) == (4 * repeats, repeats, 0, repeats, 1, 3)


@pytest.mark.slow
def test_building_a_graph_leaves_the_sessions_config_in_charge():
    source = """
import tensorflow as tf, safesummary.v1 as summary
from tensorflow.python.eager import context
with tf.Graph().as_default():
    x = tf.compat.v1.placeholder(tf.float32)
    summary.histogram("h", x), summary.scalar("s", x), summary.image("i", x)
assert context.context()._context_handle is None
"""
    succeeded(python("-c", source))


@pytest.mark.tf2
def test_with_a_tf2_writer_and_a_step_calls_are_forwarded(log, stock_log):
    def body(api):
        with tf.name_scope("outer"):
            api.histogram("h", [1.0, 2.0], family="family")
            api.scalar("s", 1.0)
            api.image("i", tf.ones([1, 2, 2, 1]))
            api.audio("a", tf.ones([1, 4]), 8000)
            return api.text("t", tf.constant("words"))

    tf.summary.experimental.set_step(4)
    assert record(log, "eager", lambda: body(summary)) == b""
    record(stock_log, "eager", lambda: body(v1.summary))
    assert log.own_bytes() == stock_log.own_bytes() != []
    assert log.fractions("outer/s") == {4: 0}


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_without_them_the_proto_is_returned(mode):
    body = lambda: summary.histogram("h", tf.constant([1, NAN]))  # noqa: E731
    found = parse((tf.function(body) if mode == "function" else body)().numpy())
    assert found["h"].num == 1 and found["nonfinite/h/fraction"] == 0.5


def inner_summary(x):
    summary.histogram("inner", x)
    return x + 1


CONTROL_FLOW = {
    "cond": lambda x: v1.cond(x[0] > 5, lambda: inner_summary(x), lambda: x),
    "nested cond": lambda x: v1.cond(x[0] < 0, lambda: x, lambda: CONTROL_FLOW["cond"](x)),
    "while_loop": lambda x: v1.while_loop(lambda y: y[0] < 3, inner_summary, [x]),
    "map_fn": lambda x: v1.map_fn(inner_summary, x),
}


@pytest.mark.lenient
@pytest.mark.parametrize("v2", [False] if IS_V1 else [False, True])
@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_a_summary_in_control_flow_does_not_spoil_the_merge(kind, v2, said, monkeypatch):
    from tensorflow.python.ops import control_flow_util

    def run(api, first):
        def build(x):
            summary.histogram("outer", CONTROL_FLOW[kind](x))
            return api.merge_all()

        found = parse(run_v1(build, np.float32([first, 1])))
        return {tag.split("/")[-1] for tag in found} - {"fraction"}

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", v2)
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError)):
        run(v1.summary, 0)
    assert run(summary, 0) == {"outer"}
    if "cond" in kind and not v2:  # which stock can merge for as long as the branch is taken
        assert run(summary, 9) == {"outer", "inner"} and run(summary, -1) == {"outer"}
        assert said() == []
    else:
        (line,) = said()
        assert "inner' (test_v1.py:" in line and line.endswith(
            "a summary made inside a loop, branch or function cannot be merged outside it: "
            "return its tensor, and log that; skipped it."
        )


@pytest.mark.lenient
def test_a_summary_in_a_datasets_function_gets_a_warning(said):
    with tf.Graph().as_default():
        v1.data.Dataset.range(3).map(inner_summary)
        assert summary.merge_all() is None
    (line,) = said()
    assert line.endswith(
        "no Session can fetch a summary made inside a Dataset's function: log its elements; "
        "skipped it."
    )


@pytest.mark.parametrize("rate", [0.5, 22050.5, 2**30])
def test_any_positive_sample_rate_gives_stocks_audio(rate):
    ours, stock = (
        parse(run_v1(lambda api=api: api.audio("a", tf.ones([1, 4]), rate)))["a/audio/0"]
        for api in (summary, v1.summary)
    )
    assert ours == stock


def test_an_error_from_a_signal_handler_is_not_taken_for_bad_data():
    class Interrupted:
        def __array__(self, *args, **kwargs):
            os.kill(os.getpid(), signal.SIGUSR1)

    def out_of_time(number, frame):
        raise ValueError("out of time")

    before = signal.signal(signal.SIGUSR1, out_of_time)
    try:
        with tf.Graph().as_default(), pytest.raises(ValueError, match="out of time"):
            summary.histogram("h", Interrupted())
    finally:
        signal.signal(signal.SIGUSR1, before)
