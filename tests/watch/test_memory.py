"""What watch keeps alive, and that training has the memory first."""

import gc
import weakref

import pytest
import tensorflow as tf
from watching import ONES, stepper, tf2, watched, xla

import safesummary

pytestmark = watched


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_a_dropped_function_is_freed_though_its_optimizer_lives(wrap):
    if not hasattr(tf.keras, "ops"):
        pytest.skip("the optimizers of Keras 2 themselves keep a graph alive")
    optimizer = tf.keras.optimizers.SGD()
    step = stepper(tf.square, wrap, optimizer)
    step(ONES)
    graph = weakref.ref(step.get_concrete_function(ONES).graph)
    del step
    stepper(tf.square)(ONES)  # the function that was called last is still known
    safesummary.status()
    gc.collect(), gc.collect()
    assert graph() is None


@tf2
def test_an_eager_tape_keeps_neither_its_target_nor_its_activations():
    weight = tf.Variable(ONES)
    with tf.GradientTape() as tape:
        hidden = weight + 1
        target = hidden + 1
    tape.gradient(target, weight)
    references = weakref.ref(hidden), weakref.ref(target)
    del hidden, target
    assert [each() for each in references] == [None, None]
