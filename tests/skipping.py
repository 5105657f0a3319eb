"""A model with state, one bad batch, and each way of training on it, for `bad_update`."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, v1
from watching import IS_KERAS_3, WRAPS, fit, keras, tf2, two_replicas

import safesummary

BATCHES = np.random.RandomState(0).normal(size=[6, 8, 3]).astype("f")
BATCHES[2, 5, 1] = NAN
ALL, GOOD = range(6), [0, 1, 3, 4, 5]


def adam():
    return keras.optimizers.Adam(0.01)


def network():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(4, use_bias=False, name="first"), layers.BatchNormalization(name="norm")]
    hidden += [layers.Dropout(0.2, name="drop")] if IS_KERAS_3 else []  # Keras 2's has no variable
    return keras.Sequential([keras.Input([3]), *hidden, layers.Dense(1, name="last")], name="net")


def everything(model, optimizer):
    own = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    state = (variable for layer in model.layers for variable in layer.variables)
    return [variable.numpy() for variable in (*state, *own)]


def stopping(train):
    try:
        train()
    except safesummary.Diverged as error:
        return error


def in_fit(batches, make_optimizer=adam, strategy=tf.distribute.get_strategy, **compiled):
    with strategy().scope():
        model = network()
        model.compile(make_optimizer(), "mse", **{"jit_compile": False, **compiled})
    x = np.concatenate(BATCHES[batches])
    error = stopping(lambda: fit(model, x, np.ones(len(x)), batch_size=8))
    return everything(model, model.optimizer), error


def loop(batches, wrap, wrap_model=lambda call: call, optimizer=adam):
    model, optimizer = network(), optimizer()
    forward = wrap_model(lambda x: model(x, training=True))

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(x) - 1))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    error = stopping(
        lambda: [(step(tf.constant(x)), safesummary.status()) for x in BATCHES[batches]]
    )
    return everything(model, optimizer), error


def session(batches, resource=False):
    with tf.Graph().as_default(), v1.Session() as running:
        x = v1.placeholder(tf.float32, [None, 3])
        kernel = v1.get_variable("kernel", initializer=tf.ones([3, 1]), use_resource=resource)
        mean = v1.get_variable("mean", initializer=0.0, trainable=False, use_resource=resource)
        loss = tf.reduce_mean(tf.square(x @ kernel - 1))
        with tf.control_dependencies([v1.assign_add(mean, tf.reduce_mean(x))]):
            train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        running.run(v1.global_variables_initializer())
        tf.compat.v1.get_default_graph().finalize()
        error = stopping(lambda: [running.run(train, {x: each}) for each in BATCHES[batches]])
        names = [np.array(variable.name) for variable in v1.global_variables()]
        return running.run(v1.global_variables()) + names, error


def scaled():
    return keras.mixed_precision.LossScaleOptimizer(adam(), dynamic_growth_steps=2)


def averaging():
    more = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
    return getattr(keras.optimizers, "experimental", keras.optimizers).Adam(use_ema=True, **more)


WAYS = {
    "fit": in_fit,
    "fit with XLA": lambda batches: in_fit(batches, jit_compile=True),
    "eager": lambda batches: loop(batches, WRAPS["eager"]),
    "two replicas": lambda batches: in_fit(batches, strategy=two_replicas),
    "session": session,
}
MORE_WAYS = {
    "several steps a call": lambda batches: in_fit(batches, steps_per_execution=3),
    "loss scaling": lambda batches: in_fit(batches, scaled),
    "accumulation and EMA": lambda batches: in_fit(batches, averaging),
    "nested function": lambda batches: loop(batches, tf.function, tf.function),
    "eager around a function": lambda batches: loop(batches, WRAPS["eager"], tf.function),
    "session with resources": lambda batches: session(batches, resource=True),
}


def each_of(ways):
    cases = [pytest.param(ways[n], id=n, marks=() if "session" in n else tf2) for n in ways]
    return pytest.mark.parametrize("train", cases)


def assert_same(found, expected, to_the_bit=True):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        if np.asarray(one).dtype.kind == "f" and not to_the_bit:
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-7)
        else:
            np.testing.assert_array_equal(one, other)
