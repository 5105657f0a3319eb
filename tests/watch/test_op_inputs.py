"""What a finding says of the inputs of the op, and the reason that it gives."""

import collections
import re

import numpy as np
import pytest
import tensorflow as tf
from support import v1
from watching import (
    ONES,
    finding,
    fit_layers,
    holds,
    keras,
    root,
    stepper,
    table,
    text,
    tf2,
    watched,
    xla,
)

pytestmark = watched
MASK = np.float32([[1, 1], [0, 0], [1, 0]])


@tf2
@pytest.mark.parametrize(
    ("loss_of", "reason"),
    [
        (lambda h: tf.reduce_mean(h[h > 5]), "was empty, and the mean of no values is NaN"),
        (lambda h: tf.acos(h * 1.5), "the acos of a number outside -1 to 1, such as 1.5, is NaN"),
        (tf.acos, "the gradient of acos at -1 and 1 is infinite"),
        (lambda h: (-h) ** 0.5, "a negative number to a fractional power is NaN"),
        (lambda h: (h - 1) ** 0.5, "the gradient of a power below 1, at a base of 0, is infinite"),
        (lambda h: tf.math.log1p(-h), "log1p(-1) is infinite"),
        (lambda h: tf.math.erfinv(h), "erfinv(1) is infinite"),
        (lambda h: tf.math.erfinv(h * 2), "erfinv of a number outside -1 to 1, such as 2, is NaN"),
        (lambda h: tf.math.digamma(h - 1), "digamma has no finite value at 0, -1, -2 and so on"),
        (lambda h: tf.nn.softmax(h + -np.inf), "was -Inf, at [0]: all of that row is masked"),
        (lambda h: tf.linalg.cholesky(-tf.eye(2) * h[0]), "is not positive definite: its lowest"),
        (lambda h: tf.math.log(tf.linalg.det(tf.eye(2)[::-1] * h[0])), "is a determinant, so its"),
        (lambda h: tf.math.log(-h) * (h - 1), "That does not mask them, because 0 times NaN"),
        (lambda h: h[:, 0] / tf.reduce_sum(MASK, 1), "a row of it is wholly masked"),
        (lambda h: tf.math.log(tf.cast(h - 1, tf.float16) + 1e-8), "float16 rounds anything below"),
        (lambda h: tf.sqrt(tf.cast(h - 1, tf.float16) + 1e-8), "float16 rounds anything below"),
        (lambda h: keras.losses.CategoricalCrossentropy()(ONES, h - 1), "a row of them sums to 0"),
    ],
)
def test_the_reason_is_given(loss_of, reason):
    stepper(loss_of)(ONES)
    holds(reason)


@tf2
def test_a_label_out_of_range_is_named_where_the_op_gives_nan():
    def loss_of(h):
        return tf.nn.sparse_softmax_cross_entropy_with_logits([0, 2, 1], h)

    stepper(loss_of, xla)(ONES)
    holds("the label 2 at index 1 is out of range: there are 2 classes, from 0 to 1")


@tf2
def test_a_nan_is_followed_through_the_loops_of_the_dense_ctc_loss():
    def loss_of(h):
        return tf.nn.ctc_loss([[1]], tf.math.log(h)[None], [1], [3], logits_time_major=False)

    stepper(loss_of)(ONES * np.float32([1, -1]))
    holds("Born in Log:", "the log of a negative number is NaN")


@tf2
def test_the_row_whose_ctc_label_does_not_fit_is_named():
    def loss_of(h):
        logits = tf.stack([h, h])
        labels = tf.sparse.from_dense([[1, 0, 0], [1, 1, 1]])
        labels = tf.SparseTensor(labels.indices, labels.values - 1, labels.dense_shape)
        return v1.nn.ctc_loss(labels, logits, [3, 3], time_major=False)

    stepper(loss_of)(ONES)
    holds("row 1 of the batch does not fit: its 3 symbols need 5 time steps, and there are 3")


@tf2
@pytest.mark.parametrize("eager", [False, True])
def test_a_variable_that_is_finite_and_yet_to_blame_is_named(eager):
    norm = keras.layers.BatchNormalization(moving_variance_initializer=lambda *a, **k: -tf.ones(*a))
    norm.trainable = False
    fit_layers([norm, keras.layers.Dense(1)], table(), eager=eager)
    holds("Its input comes from '", "moving_variance', and not from the batch.")


@tf2
def test_a_batch_of_one_row_is_pointed_out():
    stepper(lambda h: h / tf.math.reduce_variance(h, 0))(ONES[:1])
    holds("The batch has only 1 row.")


@tf2
def test_a_constant_that_float16_cannot_hold_is_explained():
    stepper(lambda h: tf.cast(h - 1, tf.float16) * -1e9)(ONES)
    holds("It is a float16, in which any number beyond 65504, such as 1e9, becomes Inf.")


@tf2
def test_a_nan_that_only_xla_gives_is_named():
    stepper(lambda h: tf.square(root(h)), xla)(0 * ONES)
    holds("Born in the backward pass of Sqrt:", "the gradient of sqrt at 0 is infinite")


@tf2
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda h: tf.math.log(h - 1 + 0.0),
        lambda h: tf.math.log(-h) * [0.0, 1.0],
        lambda h: h[:, 0] / tf.reduce_sum(2 * MASK, 1),
    ],
)
def test_no_further_op_is_blamed_that_the_values_do_not_point_to(loss_of):
    stepper(loss_of)(ONES)
    assert not re.search("float16|mask|sums to", text())


@tf2
def test_a_field_of_a_named_tuple_is_called_by_its_name():
    batch = collections.namedtuple("Batch", "observation reward")
    step = stepper(tf.square, wrap=lambda step: step)
    tf.function(lambda experience: step(experience.reward))(batch(ONES, np.nan * ONES))
    assert finding().culprit == "experience.reward"


@tf2
def test_a_class_weight_is_called_that():
    layers = [keras.layers.Dense(1)]
    fit_layers(layers, table(), class_weight={0: 1.0, 1: np.inf})
    assert finding().culprit == "class_weight"
    holds("class_weight puts +Inf in all 4 rows.")


@tf2
def test_a_feature_that_a_custom_step_takes_whole_keeps_its_name():
    class Whole(keras.Sequential):
        def train_step(self, features):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(features["age"]) - features["rating"]) ** 2)
            self.optimizer.apply_gradients(zip(tape.gradient(loss, self.weights), self.weights))
            return {"loss": loss}

    model = Whole([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd")
    model.fit(tf.data.Dataset.from_tensors({"age": ONES, "rating": np.nan * ONES}), verbose=0)
    assert finding().culprit == "x['rating']" and set(finding().inputs) == {"age", "rating"}
