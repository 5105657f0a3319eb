"""Summaries inside `jit_compile=True`."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, record

import safesummary
from safesummary._live import mailbox as _mailbox

pytestmark = pytest.mark.tf2


def test_stock_does_not_compile(stock_log):
    with pytest.raises(tf.errors.OpError):
        record(stock_log, "xla", lambda: tf.summary.scalar("s", 1.0, 0), summary=tf.summary)


@pytest.mark.parametrize("strict", [False, True])
def test_many_calls_between_flushes_keep_every_point_and_its_step(strict, log):
    safesummary.configure(strict=strict)
    writer, steps = safesummary.create_file_writer(log.path), 3 * _mailbox.ROWS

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
def test_one_call_that_overflows_the_ring_drops_old_points_but_no_counts(log, said):
    steps = 2 * _mailbox.ROWS

    def epoch():
        def step(number):
            safesummary.histogram("h", [1.0, tf.where(number // 3 == 2, NAN, 2.0)], number)
            return [number + 1]

        tf.while_loop(lambda number: number < steps, step, [tf.constant(0, tf.int64)])

    record(log, "xla", epoch)
    assert log.steps("while/h") == list(range(_mailbox.ROWS + 1, steps))
    assert log["nonfinite/while/h/nan"] == {6: 3}
    assert safesummary.status().dropped == {"xla overflow": _mailbox.ROWS + 1}
    assert any("kept their non-finite counts" in line for line in said())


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
    model.export(str(tmp_path / "model"))
    assert tf.saved_model.load(str(tmp_path / "model")).serve(x).shape == (8, 1)
