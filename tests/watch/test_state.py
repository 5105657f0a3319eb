"""Causes that lie in a variable, or that were written to one."""

import pytest
import tensorflow as tf
from support import NAN
from watching import (
    ONES,
    absolute,
    finding,
    fit_layers,
    holds,
    keras,
    stepper,
    table,
    text,
    tf2,
    watched,
)

import safesummary

pytestmark = watched


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_statistics_that_overflow_are_named_though_the_loss_is_finite(eager):
    x = table()
    x[5, 1] = 1e25
    layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1)]
    fit_layers(layers, x, eager=eager)
    holds("update 2 (", "wrote NaN or Inf to '", "moving_variance'", "x reaches N in row 1, column")
    holds("Born in layer 'norm' (BatchNormalization), in its op ")


@tf2
def test_a_normalization_that_was_adapted_to_nan_is_named():
    raw, norm = table(), keras.layers.Normalization(name="scaler")
    raw[3, 2] = NAN
    norm.adapt(raw)
    fit_layers([norm, keras.layers.Dense(1)], table())
    holds("The layer 'scaler' (Normalization) already held NaN at [2]", "from `adapt`")
    assert finding().origin == "weights" and "were finite" not in text()


@tf2
def test_a_weight_that_is_spoiled_between_updates_is_dated():
    step = stepper(tf.square)
    step(ONES)
    safesummary.status()
    step.weight.assign([1, NAN])
    step(ONES)
    holds("It was finite after update 1, so something else changed it since:")


@tf2
def test_the_second_optimizer_of_a_step_points_to_the_first():
    critic, maker = tf.Variable(1.0, name="critic"), tf.Variable(1.0, name="maker")
    first, second = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1)

    @tf.function
    def step(real):
        with tf.GradientTape() as tape:
            loss = absolute(critic * real)
        first.apply_gradients([(tape.gradient(loss, critic), critic)])
        with tf.GradientTape() as tape:
            loss = critic * maker
        second.apply_gradients([(tape.gradient(loss, maker), maker)])

    step(tf.constant(1.0)), step(tf.constant(0.0))
    cause, effect = safesummary.status().findings
    assert effect.text.startswith("update 2 (of the SGD that trains 'maker') is the first")
    assert cause.culprit == "Sqrt" and "spoiled by update 2 of another optimizer" in effect.text
