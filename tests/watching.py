"""Small training steps for the tests of watch, and ways to look at its finding."""

import inspect
import re

import numpy as np
import pytest
import tensorflow as tf

import safesummary

keras = tf.keras
tf2 = pytest.mark.tf2
watched = [pytest.mark.usefixtures("watch_on"), pytest.mark.filterwarnings("ignore::UserWarning")]
"""The marks of a file whose tests all run under `install(watch=True)`."""

IS_KERAS_3 = hasattr(keras, "ops")
HAS_OLD_OPTIMIZERS = not hasattr(keras.optimizers.SGD, "build")
"""In an eager step, a finite update of those stays if only later state is bad."""
ONES = np.ones([3, 2], np.float32)


def text():
    """The one finding, with its line numbers and huge figures left out."""
    (finding,) = safesummary.status().findings
    return re.sub(r"(?<=\.py:)\d+|\b\d\.?\d?\d?e\+\d+", "N", finding.text)


def says(expected):
    assert text() == inspect.cleandoc(expected)


def stepper(loss_of, wrap=tf.function, optimizer=None):
    """A training step for one weight of shape [2], which starts as ones."""
    weight = tf.Variable([1.0, 1.0], name="w")
    optimizer = optimizer or tf.keras.optimizers.SGD(0.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loss_of(x * weight))
        optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight]))

    step = wrap(step)
    step.weight = weight
    return step


def xla(step, **more):
    return tf.function(step, jit_compile=True, **more)


def root(h):
    return tf.sqrt(h)


def adam_without_epsilon():
    optimizer = tf.keras.optimizers.Adam()
    optimizer.epsilon = 0.0  # the constructor of Keras 2.10 takes 0 for the default
    return optimizer


def holds(*parts):
    # A finding may quote the very line of the test that has the expected words in a string.
    found = re.sub(r'(\.py:N [^"\n]*)".*', r"\1", text())
    assert [part for part in parts if part not in found] == [], found


def finding():
    (found,) = safesummary.status().findings
    return found


def table(rows=16, columns=3):
    return np.random.RandomState(0).normal(size=[rows, columns]).astype("f")


def absolute(h):
    return tf.sqrt(h * h)


def two_replicas():
    # Collectives would clash with those of the strategies that this process made before.
    return tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"], tf.distribute.ReductionToOneDevice())


WRAPS = {"eager": lambda step: step, "function": tf.function, "xla": xla}
every_way = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
two_ways = pytest.mark.parametrize("wrap", list(WRAPS.values())[:2], ids=list(WRAPS)[:2])


def fit(model, x, y=None, **options):
    """Trains a compiled model on batches of 4, in order."""
    y = np.ones([len(x), 1], "f") if y is None else y
    return model.fit(x, y, **{"batch_size": 4, "shuffle": False, "verbose": 0, **options})


def fit_layers(layers, x, optimizer="sgd", loss="mse", jit=False, eager=False, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(optimizer, loss, jit_compile=jit, run_eagerly=eager)
    fit(model, x, **options)
    return model
