"""Summaries inside `jit_compile=True`."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, record

import safesummary
from safesummary._live import ring

pytestmark = pytest.mark.tf2


def test_stock_does_not_compile(stock_log):
    with pytest.raises(tf.errors.OpError):
        record(stock_log, "xla", lambda: tf.summary.scalar("s", 1.0, 0), summary=tf.summary)


@pytest.mark.parametrize("strict", [False, True])
def test_many_calls_between_flushes_keep_every_point_and_its_step(strict, log):
    safesummary.configure(strict=strict)
    writer, steps = safesummary.create_file_writer(log.path), 400

    @tf.function(jit_compile=True)
    def step(number):
        with writer.as_default():
            safesummary.scalar("s", tf.where(number == 300, NAN, 2.0), number)

    for number in range(steps):
        step(tf.constant(number, tf.int64))
    writer.flush()
    assert log.steps("s") == [number for number in range(steps) if number != 300]
    assert log["nonfinite/s/nan"] == {300: 1}


@pytest.mark.lenient
def test_one_call_that_overflows_the_ring_counts_what_it_drops_and_hides_no_nan(log, said):
    steps, buckets = 2200, 1000  # each frame takes 32 rows

    def epoch():
        def step(number):
            values = [1.0, tf.where(number // 3 == 700, NAN, 2.0)]
            safesummary.histogram("h", values, number, buckets)
            return [number + 1]

        tf.while_loop(lambda number: number < steps, step, [tf.constant(0, tf.int64)])

    record(log, "xla", epoch)
    kept = (ring.ROWS - ring.RESERVED_ROWS) // 32
    assert log.steps("while/h") == [*range(kept), 2100, 2101, 2102]
    assert log.steps("nonfinite/while/h/nan") == [2100, 2101, 2102]
    assert safesummary.status().dropped == {"xla overflow": steps - kept - 3}
    assert said()[-1] == (
        "safesummary: 'xla': one call logged more under XLA than can be kept until it returns; "
        "dropped its latest records, the finite ones first."
    )
    record(log, "xla", epoch)  # this one goes round the ring's end
    assert log.steps("while/h") == 2 * [*range(kept), 2100, 2101, 2102]


@pytest.mark.lenient
def test_what_cannot_leave_xla_is_skipped_with_a_warning(log, said):
    def body(x):
        safesummary.image("image", x, 0)
        safesummary.text("text", "words", 0)
        safesummary.histogram("h", x, 0)
        return x + 1

    assert record(log, "xla", body, np.ones([1, 1, 1, 1], np.float32)) == 2
    assert log.tags() == {"h", "nonfinite/h/fraction"}
    assert ["cannot leave XLA" in line for line in said()] == [True, True]


def test_a_tensor_whose_size_depends_on_the_data_is_counted(log):
    record(log, "xla", lambda x: safesummary.histogram("h", x[~(x < 0)], 0), [-1, 1, NAN, 2, -1])
    assert log["h"][0][:, 2].sum() == 2 and log.fractions("h") == {0: np.float32(1 / 3)}


def test_under_install_a_function_first_traced_outside_xla_works_inside(log):
    safesummary.install()
    inner = tf.function(lambda step: tf.summary.scalar("s", 1.0, step), autograph=False)
    with tf.summary.create_file_writer(log.path).as_default():
        inner(tf.constant(0, tf.int64))
        tf.function(lambda step: inner(step), jit_compile=True)(tf.constant(1, tf.int64))
    assert log.steps("s") == [0, 1]


@pytest.mark.parametrize("strict", [False, True])
def test_a_keras_layer_logs_from_a_compiled_fit_and_the_model_still_exports(strict, log, tmp_path):
    import keras

    safesummary.configure(strict=strict)
    optimizer = keras.optimizers.SGD()

    class Probe(keras.layers.Layer):
        def call(self, x):
            safesummary.histogram("x", x, tf.convert_to_tensor(optimizer.iterations))
            return x

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1), Probe(name="probe")])
    model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=4)
    x = np.ones([8, 2], np.float32)
    x[5] = NAN
    with safesummary.create_file_writer(log.path).as_default():
        model.fit(x, x[:, 0], batch_size=1, shuffle=False, verbose=0)
    (tag,) = (tag for tag in log.tags() if tag.endswith("probe/x"))
    assert log.fractions(tag) == {step: step >= 5 for step in range(8)}
    getattr(model, "export", model.save)(str(tmp_path / "model"))
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    assert getattr(loaded, "serve", loaded)(x).shape == (8, 1)


def test_one_compiled_function_can_call_another_under_two_writers(log, stock_log):
    writers = [safesummary.create_file_writer(each.path) for each in (log, stock_log)]
    inner = tf.function(lambda step: safesummary.scalar("s", 1.0, step))

    @tf.function(jit_compile=True)
    def outer():
        inner(0)
        with writers[1].as_default():
            inner(1)

    with writers[0].as_default():
        outer()
    writers[1].flush()
    assert (log.steps("s"), stock_log.steps("s")) == ([0], [1])


def test_frames_that_wrap_around_the_end_of_the_ring_arrive_whole(log):
    buckets = ring.ROWS * ring.WIDTH // 23
    values = tf.range(buckets, dtype=tf.float32) + 0.5
    step = tf.function(lambda n: safesummary.histogram("h", values, n, buckets), jit_compile=True)
    with safesummary.create_file_writer(log.path).as_default():
        for number in range(26):
            step(tf.constant(number, tf.int64))
    tables = log["h"]
    assert list(tables) == list(range(26))
    assert all(np.array_equal(table, tables[0]) for table in tables.values())
    assert tables[0][:, 2].sum() == buckets
