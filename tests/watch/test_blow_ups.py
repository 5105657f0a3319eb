"""What a finding says of the updates that led up to it."""

import numpy as np
import tensorflow as tf
from watching import ONES, holds, keras, root, stepper, text, tf2, watched

import safesummary

pytestmark = watched


@tf2
def test_one_update_is_enough_to_show_a_rate_that_is_too_high():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(1e20))
    step(ONES), step(ONES)
    holds("their norm went from 1.41 to N in update 1, at a learning rate of N.", "is too high")


@tf2
def test_a_blow_up_that_one_batch_began_names_that_batch():
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(0.01))
    for scale in (1, 1, 1, 1, 1e12, 1):
        step(np.float32(scale) * ONES)
    holds("look at the batch of update 5.")
    assert "too high" not in text()


@tf2
def test_a_spike_is_stated_and_a_rate_of_0_is_not_blamed(said):
    step = stepper(root)
    for scale in (1, 1e26, 1, -1):
        step(np.float32(scale) * ONES)
    holds("with a peak of N at update 2.", "The weights had not blown up")
    assert "learning rate" not in text() and len(said()) == 1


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
