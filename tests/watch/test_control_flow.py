"""Causes that lie inside loops, branches and functions."""

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, quick_if, v1
from watching import (
    ONES,
    absolute,
    every_way,
    fit_layers,
    holds,
    keras,
    root,
    stepper,
    tf2,
    watched,
)

pytestmark = watched


def squared_log(h):
    return tf.math.log(h * h)


INSIDE = [
    (squared_log, "Born in Log, in turn 2 (counting from 0) of a loop", "log(0) is infinite"),
    (absolute, "backward pass of Sqrt, in turn 2 (counting from 0) of a loop", "sqrt at 0 is"),
]


def sequences():
    x = np.ones([4, 5, 2], "f")
    x[1, 2] = 0
    return x


@tf2
@pytest.mark.parametrize(("link", "place", "reason"), INSIDE)
@pytest.mark.parametrize("jit", [False, True])
@quick_if(lambda jit, **_: not jit)
def test_an_op_in_a_recurrent_cell_is_named_with_its_turn(link, place, reason, jit):
    class Cell(keras.layers.Layer):
        state_size = 2

        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(2, 2), initializer="ones")

        def call(self, x, states):
            h = link(x @ self.kernel) + states[0] / 2
            return h, [h]

    fit_layers([keras.layers.RNN(Cell(name="cell"))], sequences(), jit=jit)
    holds(place + ", in layer 'cell':", reason, "return tf.")


@pytest.mark.parametrize(("link", "place", "reason"), INSIDE)
@pytest.mark.parametrize("resource", [False, True])
def test_an_op_in_a_v1_loop_is_named_with_its_turn(link, place, reason, resource):
    was_v2 = not IS_V1 and v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 5, 2])
            kernel = v1.get_variable("kernel", initializer=tf.ones([2, 2]), use_resource=resource)
            by_time = tf.transpose(x, [1, 0, 2])
            states = tf.scan(lambda h, now: link(now @ kernel) + h / 2, by_time, x[:, 0])
            train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(states))
            session.run(kernel.initializer)
            session.run(train, {x: sequences()})
    finally:
        v1.enable_control_flow_v2() if was_v2 else None
    holds(place, reason, "return tf.")


@pytest.mark.skipif(not IS_V1, reason="TensorFlow 2 has these cells from Keras")
def test_a_bad_batch_is_traced_through_a_dynamic_rnn_with_dropout():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 5, 2], "x")
        cell = v1.nn.rnn_cell.DropoutWrapper(v1.nn.rnn_cell.LSTMCell(3), output_keep_prob=0.9)
        outputs, _ = v1.nn.dynamic_rnn(cell, x, [5, 4, 5, 3], dtype=tf.float32)
        train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(outputs))
        session.run(v1.global_variables_initializer())
        session.run(train, {x: np.where(sequences(), 1, NAN)})
    holds("x has NaN in row 1, in position 2, in all 2 features.")


@tf2
@every_way
@pytest.mark.parametrize(("value", "place"), [(-1, "in Sqrt"), (0, "in the backward pass of Sqrt")])
def test_an_op_in_a_nested_function_is_named(wrap, value, place):
    stepper(tf.function(root), wrap)(tf.constant(value * ONES))
    holds(f"Born {place}", "return tf.sqrt(h)", f"Its input was {value}, and")


@tf2
def test_an_op_in_a_branch_is_named():
    stepper(lambda h: tf.cond(h[0, 0] > 0, lambda: h, lambda: root(h)))(0 * ONES)
    holds("the backward pass of Sqrt, in a branch of a cond", "return tf.sqrt(h)")


@tf2
def test_the_replay_writes_none_of_the_programs_variables():
    calls = tf.Variable(0.0)

    @tf.function
    def counting(h):
        calls.assign_add(1)
        return tf.math.log(h - calls)

    step = stepper(counting)
    step(2 * ONES), step(2 * ONES)
    holds("update 2 is", "Its input was 0, and log(0) is infinite")
    assert calls.numpy() == 2


@tf2
def test_an_op_that_cannot_be_run_again_shows_what_went_in_and_came_out():
    def spoil(h):
        return h * tf.numpy_function(lambda x: x * np.float32(NAN), [h], tf.float32)

    stepper(spoil)(ONES)
    holds("Born in a Python function", "Its input was 1.", "What came out held NaN.")


@tf2
def test_a_replay_that_draws_its_own_numbers_says_so():
    stepper(tf.function(lambda h: root(-h * tf.random.uniform([], 1, 2))))(ONES)
    holds("Born in Sqrt", "could not repeat all random draws")
