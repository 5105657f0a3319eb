"""Gradients that reach their optimizer in a later call, or never."""

import pytest
import tensorflow as tf
from watching import ONES, WRAPS, every_way, finding, holds, keras, root, tf2, two_ways, watched

import safesummary
from safesummary._tf.training import variables
from safesummary._watch.step import by_hand, pending_gradients

pytestmark = watched


@tf2
@pytest.mark.parametrize("way", ["eager", "two functions", "eager update", "branch"])
def test_gradients_that_are_accumulated_by_hand_lead_back_to_their_op(way):
    weight, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD()
    total = tf.Variable([0.0, 0.0], trainable=False, name="total")

    def update():
        optimizer.apply_gradients([(total.read_value(), weight)])

    def accumulate(y, last):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(weight / y)
        total.assign_add(tape.gradient(loss, weight))
        if way == "branch":
            tf.cond(last, update, lambda: None)

    step = accumulate if way == "eager" else tf.function(accumulate)
    for index, y in enumerate([3.0, 3.0, 0.0]):
        step(tf.constant([y, 3.0]), tf.constant(index == 2))
    if way != "branch":
        (tf.function(update) if way == "two functions" else update)()
    for _ in range(2):  # the weights are now NaN, which is no new finding
        safesummary.status(), step(tf.ones([2]), tf.constant(False))
    holds("in call 3 since the previous update", "Born in RealDiv", "it divided by 0")


@tf2
@every_way
def test_an_update_without_an_optimizer_is_explained_once_it_spoils_the_weights(wrap):
    weight = tf.Variable([1.0, 1.0])

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(root(weight * x))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    for value in (1, 0, 1, 1):
        step(tf.constant(value * ONES))
    holds("Born in the backward pass of Sqrt:", "No optimizer applied these gradients, but")
    assert finding().update == 2


@tf2
@two_ways
def test_bad_gradients_that_the_program_throws_away_raise_no_alarm(wrap, said):
    weight = tf.Variable(0.0)

    @wrap
    def slope():
        with tf.GradientTape() as tape:
            loss = root(weight)
        return tape.gradient(loss, weight)

    slope(), slope()
    assert not said()


def slope_and_update(wrap):
    weight = tf.Variable(1.0)
    optimizer = keras.optimizers.SGD(0.0)

    @wrap
    def slope(x):
        with tf.GradientTape() as tape:
            loss = tf.math.log(x) * weight
        return tape.gradient(loss, weight)

    @wrap
    def update(gradient):
        optimizer.apply_gradients([(gradient, weight)])

    return lambda x: slope(tf.constant(x)), update


@tf2
@two_ways
def test_gradients_that_may_have_been_thrown_away_are_not_given_the_whole_blame(wrap):
    slope, update = slope_and_update(wrap)
    slope(0.0)
    update(slope(float("nan")))
    holds("bad in 2 calls", "about the first, call 1", "the cause is in a later call")


@tf2
@two_ways
def test_gradients_that_were_thrown_away_before_the_last_update_are_forgotten(wrap):
    slope, update = slope_and_update(wrap)
    slope(0.0)
    safesummary.status()
    update(slope(1.0))
    update(slope(-1.0))
    holds("the log of a negative number is NaN")


@tf2
def test_a_program_with_no_optimizer_is_told_what_watch_cannot_do(said, monkeypatch):
    monkeypatch.setattr(by_hand, "seen", type(by_hand.seen)())
    safesummary.configure(bad_update="skip")
    weight = tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(weight)
        weight.assign_sub(tape.gradient(loss, weight))

    step()
    by_hand.say_if_nothing_was_watched()
    assert said() == [
        "safesummary: this step changes its weights without an optimizer, so it cannot be skipped.",
        "safesummary: watch saw gradients, but no optimizer applied them. It cannot log, stop or "
        "skip updates that are made by hand.",
    ]


@tf2
@two_ways
@pytest.mark.parametrize("apply_in", [WRAPS["eager"], tf.function])
def test_each_of_two_models_is_blamed_for_its_own_op(wrap, apply_in):
    def learner(op):
        weight = tf.Variable([1.0, 2.0])
        optimizer = keras.optimizers.SGD(0.1)

        @wrap
        def gradient_of(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(op(x) * weight)
            return tape.gradient(loss, weight)

        @apply_in
        def apply(gradient):
            optimizer.apply_gradients([(gradient, weight)])

        return gradient_of, apply

    (of_root, train_root), (of_log, train_log) = learner(tf.sqrt), learner(tf.math.log)
    for x in (tf.ones([2]), tf.ones([2]), -tf.ones([2])):
        gradients = of_root(x), of_log(x)
        train_log(gradients[1])
        train_root(gradients[0])
    assert [found.culprit for found in safesummary.status().findings] == ["Log", "Sqrt"]


@tf2
def test_gradients_of_weights_that_are_gone_are_not_given_to_their_successors(monkeypatch):
    monkeypatch.setattr(variables, "identities", lambda variable: [1])  # as when an `id` is reused
    weight = tf.Variable(1.0)
    pending_gradients.of_tapes([weight]).add(True, None)
    assert pending_gradients.of_tapes([weight]).waiting.calls == 1
    del weight
    assert pending_gradients.take([[1]]) == []
