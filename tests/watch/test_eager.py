"""Causes in a step that runs eagerly."""

import numpy as np
import tensorflow as tf
from support import NAN
from watching import fit_layers, holds, keras, stepper, table, tf2, watched

pytestmark = watched


@tf2
def test_an_eager_batch_is_named_as_the_program_names_it():
    weight, optimizer = tf.Variable([1.0, 1.0]), keras.optimizers.SGD()
    features = {"age": np.float64([[1, 1], [1, NAN]])}
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * features["age"])
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    holds("The batch was already bad: features['age'] has NaN in row 1, in column 1.")


@tf2
def test_an_eager_fit_names_the_layer_the_epoch_and_the_batch():
    x = table()
    x[5, 1] = 1e30
    fit_layers([keras.layers.Dense(1, name="head")], x, eager=True)
    holds("update 2 (epoch 1, batch 2)", "overflows float32", "x reaches N in row 1, column 1")


@tf2
def test_gradients_that_go_bad_after_the_tape_are_not_blamed_on_it():
    weight, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.SGD()
    with tf.GradientTape() as tape:
        loss = 0 * weight
    gradient = tape.gradient(loss, weight)
    optimizer.apply_gradients([(gradient / tf.norm(gradient), weight)])
    holds("They were finite when the tape gave them, so look at what is done to them after that.")


@tf2
def test_an_eager_input_is_not_taken_for_data_without_a_word():
    step = stepper(tf.square, lambda step: step)
    step(tf.zeros([1, 2]) / 0)
    holds(
        "The batch has only 1 row.", "Watch sees only what runs under the tape, and not how x was"
    )
