"""Causes that lie in the optimizer."""

import numpy as np
import pytest
import tensorflow as tf
from watching import (
    ONES,
    adam_without_epsilon,
    every_way,
    finding,
    fit_layers,
    holds,
    keras,
    root,
    stepper,
    table,
    text,
    tf2,
    two_ways,
    watched,
)

pytestmark = watched


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_a_schedule_that_gives_nan_is_named(eager):
    class Warm(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * tf.sqrt(1.5 - tf.cast(step, tf.float32))

    fit_layers(
        [keras.layers.Dense(1)], table(), optimizer=keras.optimizers.SGD(Warm()), eager=eager
    )
    holds("update 3 (", "The learning rate is nan. It comes from Warm:")
    assert finding().origin == "optimizer" and (eager or "Born in Sqrt:" in text())


@tf2
@every_way
def test_an_update_that_spoils_finite_gradients_is_laid_to_the_optimizer(wrap):
    stepper(tf.square, wrap, adam_without_epsilon())(ONES * np.float32([1, 0]))
    holds("the optimizer's update left NaN or Inf in 'w'.", "With an epsilon of 0, it divides 0")
    assert (finding().origin, finding().culprit) == ("optimizer", "w")


@tf2
def test_adams_epsilon_in_float16_is_named():
    layer = keras.layers.Dense(1, dtype="float16")
    fit_layers([layer], table() * [1, 1, 0], optimizer=keras.optimizers.Adam(epsilon=1e-8))
    holds("Adam then divides by its epsilon alone: 1e-08, which is 0 in float16.")


@tf2
def test_a_constraint_is_pointed_out():
    class Rooted(keras.constraints.Constraint):
        def __call__(self, w):
            return tf.sqrt(-tf.abs(w))

    fit_layers([keras.layers.Dense(1, kernel_constraint=Rooted())], table())
    holds("The update ends with the constraint of '", "Rooted:", "def __call__(self, w):")


@tf2
@two_ways
def test_an_error_inside_the_first_bad_update_does_not_spend_the_alarm(wrap):
    refuses = tf.Variable(True)

    class Refusing(keras.optimizers.SGD):
        def refuse(self):
            return tf.control_dependencies([tf.Assert(~refuses, ["refused"])])

        def update_step(self, *args):
            with self.refuse():
                return super().update_step(*args)

        def _resource_apply_dense(self, *args, **kwargs):  # its name on TensorFlow 2.10
            with self.refuse():
                return super()._resource_apply_dense(*args, **kwargs)

    step = stepper(root, wrap, Refusing())
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused"):
        step(0 * ONES)
    refuses.assign(False)
    step(-ONES)
    holds("the sqrt of a negative number is NaN")


@tf2
def test_updates_are_counted_on_from_a_restored_optimizer_and_so_is_its_schedule():
    schedule = keras.optimizers.schedules.PolynomialDecay(0.0, 1000, end_learning_rate=0.01)
    optimizer = keras.optimizers.SGD(schedule)
    optimizer.iterations.assign(500)
    step = stepper(tf.square, optimizer=optimizer)
    step(1e10 * ONES)
    step(1e10 * ONES)
    holds("update 502 is", "The learning rate was 0.005 at update 501 and 0.00501 at update 502.")
