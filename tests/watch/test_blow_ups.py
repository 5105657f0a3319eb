"""What a finding says of the updates that led up to it."""

import numpy as np
import tensorflow as tf
from watching import ONES, fit_layers, holds, keras, root, stepper, table, text, tf2, watched

import safesummary

pytestmark = watched


@tf2
def test_one_update_is_enough_to_show_a_rate_that_is_too_high():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(1e20))
    step(ONES), step(ONES)
    holds("their norm went from 1.41 to N in update 1, at a learning rate of N.", "is too high")


@tf2
def test_a_blow_up_that_one_batch_began_names_that_update():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(0.01))
    for scale in (1, 1, 1, 1, 1e12, 1):
        step(np.float32(scale) * ONES)
    holds("That began with one gradient of norm N at update 5, where none had been over")
    assert "too high" not in text()


@tf2
def test_a_past_spike_is_left_out_of_a_finding_that_it_does_not_bear_on(said):
    step = stepper(root)
    for scale in (1, 1e26, 1, -1):
        step(np.float32(scale) * ONES)
    assert text().endswith("is NaN.\n  The batch and the weights were finite.")
    assert len(said()) == 1


@tf2
def test_a_spike_before_an_overflow_is_stated_and_a_rate_of_0_is_not_blamed():
    step = stepper(tf.square)
    for scale in (1, 1e13, 1, 1e20):
        step(np.float32(scale) * ONES)
    holds("with a peak of N at update 2.")
    assert "learning rate" not in text()


@tf2
def test_targets_that_leave_the_loss_unbounded_are_not_put_down_to_the_rate():
    x = np.abs(table(64))
    layers = [keras.layers.Dense(8, "relu") for _ in range(2)] + [keras.layers.Dense(1, "sigmoid")]
    fit_layers(layers, x, loss="binary_crossentropy", y=255.0 * (x[:, :1] > 0.3), epochs=3)
    holds("so it seems to have no lower bound.", "a cross-entropy needs them from 0 to 1")
    assert "too high" not in text()


@tf2
def test_the_layer_in_which_finite_values_leap_is_named():
    x = np.abs(table(64))
    x[:, 1] = np.arange(64) >= 32
    scale = keras.layers.Normalization(name="scale")
    scale.adapt(x[:32])
    fit_layers([scale, keras.layers.Dense(1)], x)
    holds(" to N in layer 'scale' (Normalization), in its op RealDiv")
    assert "too high" not in text()


@tf2
def test_a_rate_that_has_leapt_is_blamed_rather_than_the_batch():
    optimizer = keras.optimizers.SGD(0.01)
    step = stepper(tf.square, optimizer=optimizer)
    for rate in [0.01] * 5 + [1e4] * 6:
        optimizer.learning_rate.assign(rate)
        step(ONES)
    holds("The learning rate is too high: it leapt from 0.01 to N at update 6.")


@tf2
def test_a_sustained_blow_up_is_said_once_before_any_nan(said):
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(0.5))
    for _ in range(20):
        step(ONES)
    assert not safesummary.status().findings
    assert said() == [
        "safesummary: training has been blowing up for 5 updates, though update 12 is still finite."
    ]


@tf2
def test_a_rate_that_has_changed_is_given_with_its_updates():
    optimizer = keras.optimizers.SGD(0.01)
    step = stepper(tf.square, optimizer=optimizer)
    for rate in (0.01, 1e20, 5):
        optimizer.learning_rate.assign(rate)
        step(ONES)
    holds("The learning rate was 0.01 at update 1, N at update 2 and 5 at update 3.")
    assert "at a learning rate of" not in text()


@tf2
def test_a_state_that_grows_at_each_turn_of_a_loop_is_said_to():
    def powers(h):
        return tf.while_loop(lambda _: True, lambda x: [x * 1e10], [h], maximum_iterations=9)

    stepper(powers)(ONES)
    holds("Its largest input had grown from 1 to N over the last 4 times that this step ran it.")
