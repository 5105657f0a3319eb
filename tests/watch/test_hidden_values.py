"""Causes behind ops that swallow NaN."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN
from watching import (
    ONES,
    finding,
    fit_layers,
    holds,
    keras,
    stepper,
    table,
    text,
    tf2,
    two_ways,
    watched,
)

import safesummary

pytestmark = watched


@tf2
def test_a_nan_that_max_pool_hides_is_still_traced_to_its_birth():
    def pooled(h):
        return tf.square(tf.nn.max_pool2d(tf.math.log(h)[None, :, :, None], 2, 2, "VALID"))

    stepper(pooled)(-ONES)
    assert finding().culprit == "Log"


@tf2
def test_weights_that_are_nan_are_a_divergence_whatever_the_loss(log):
    step = stepper(lambda h: tf.where(h > 0, h, 0.0), optimizer=keras.optimizers.SGD(0.1))
    with safesummary.create_file_writer(log.path).as_default():
        for x in [ONES, ONES * np.float32([1, NAN]), ONES, ONES]:
            step(x)
    (run,) = safesummary.report(log.path).runs
    assert run.diverged and "recovered" not in run.advice and "--watch" not in run.advice
    safesummary.configure(stop_after=1)
    with pytest.raises(safesummary.Diverged, match="watch/weight_norm"):
        for _ in range(2):
            step(ONES), safesummary.status()


@tf2
@two_ways
def test_a_where_that_masks_too_late_is_pointed_out(wrap):
    labels = np.float32([[1, 1], [1, NAN], [1, 1]])

    def masked(h):
        error = tf.square(h - labels)
        return tf.where(tf.math.is_nan(labels), 0.0, error)

    stepper(masked, wrap)(ONES)
    holds("were dropped by tf.where:", "too late for the gradient of Square:", "error = tf.square(")


@tf2
def test_a_nan_that_is_never_selected_is_not_blamed():
    stepper(lambda h: tf.where(h > 5, NAN, tf.math.log(h)))(0 * ONES)
    assert finding().culprit == "Log"


@tf2
def test_a_nan_is_followed_through_complex_numbers():
    stepper(lambda h: tf.abs(tf.signal.rfft(tf.math.log(h))))(-ONES)
    assert finding().culprit == "Log"


@tf2
def test_an_overflow_to_minus_inf_is_not_taken_for_a_mask():
    stepper(lambda h: tf.square(h * [-1e30, -1e10] * 1e10))(ONES)
    assert finding().culprit == "Mul"


@tf2
def test_a_where_is_not_said_to_drop_what_gets_past_it():
    x = table()
    x[:, 1] = NAN
    dense = tf.keras.layers.Dense
    fit_layers([dense(4, "relu"), dense(1, "sigmoid")], x, loss="binary_crossentropy")
    assert "in column 1" in text() and "dropped by" not in text()
