"""Causes of NaN that are planted in a small model, and each way of training that model."""

from typing import Callable, NamedTuple

import numpy as np
import tensorflow as tf
from support import NAN, needs_estimator, v1
from watching import fit, two_replicas

import safesummary

ROWS, BATCHES = 4, 4
BAD = 2 * ROWS + 1
"""Row 1 of the third batch."""


# Each takes a layer's output, and a column of ones that has a 0 in the bad row.
def plain(h, gate):
    return h


def log_of_zero(h, gate):
    return tf.math.log(tf.sigmoid(h) * gate)


def zero_by_zero(h, gate):
    return h * gate / gate


def sqrt_at_zero(h, gate):
    return tf.sqrt(tf.square(h * gate))


def exp_overflow(h, gate):
    return tf.exp(h + 1000 * (1 - gate))


def half_overflow(h, gate):
    return tf.cast(tf.square(tf.cast(h + 1000 * (1 - gate), tf.float16)), tf.float32)


def masked(h, gate):
    return tf.nn.softmax(h + tf.math.log([1.0, 0.0]))


def through_half(h, gate):
    return tf.cast(tf.cast(h, tf.float16), tf.float32)


class Cause(NamedTuple):
    op: Callable = plain
    expected: tuple = ()
    """The origin, the culprit, and words that the text must hold."""
    spoil: str = ""
    rate: float = 0.01
    scale: float = 0


CAUSES = {
    "input": Cause(expected=("batch", "x", "has NaN in row 1, in column 1."), spoil="x"),
    "label": Cause(expected=("batch", "y", "has NaN in row 1, in column 1."), spoil="y"),
    "log": Cause(log_of_zero, ("forward", "Log", "log(0) is infinite")),
    "0/0": Cause(zero_by_zero, ("forward", "RealDiv", "it divided 0 by 0")),
    "sqrt": Cause(sqrt_at_zero, ("backward", "Sqrt", "the gradient of sqrt at 0 is infinite")),
    "exp": Cause(exp_overflow, ("forward", "Exp", "the result overflows float32")),
    "float16": Cause(half_overflow, ("forward", "Square", "the result overflows float16")),
    "rate": Cause(expected=("forward", "Square", "the learning rate is too high"), rate=1e7),
    "mask": Cause(masked),
    "scaling": Cause(through_half, scale=2.0**20),
}


def data(cause):
    random = np.random.RandomState(0)
    arrays = {name: random.uniform(0.5, 1, (ROWS * BATCHES, 2)).astype("f") for name in "xy"}
    arrays["x"][:, 0] = np.arange(ROWS * BATCHES) != BAD
    if cause.spoil:
        arrays[cause.spoil][BAD, 1] = NAN
    return arrays["x"], arrays["y"]


def batches(cause):
    return zip(*(np.split(array, BATCHES) for array in data(cause)))


def squared_error(y, predicted):
    return tf.reduce_mean(tf.square(y - predicted))


def keras_parts(cause):
    keras = tf.keras

    class Planted(keras.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(2, 2), initializer="identity")

        def call(self, x):
            return cause.op(tf.matmul(x, self.kernel), x[:, :1])

    model = keras.Sequential([keras.Input([2]), Planted(name="planted")])
    optimizer = keras.optimizers.SGD(cause.rate)
    if cause.scale:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=cause.scale)
    return model, optimizer


def in_fit(cause, jit=False, **options):
    with options.pop("scope", tf.distribute.get_strategy().scope()):
        model, optimizer = keras_parts(cause)
        model.compile(optimizer, squared_error, jit_compile=jit)
    fit(model, *data(cause), batch_size=ROWS, **options)
    return model.get_weights()


def loop(cause, jit=False, traced=True):
    model, optimizer = keras_parts(cause)
    weights = model.trainable_variables
    getattr(optimizer, "build", lambda _: None)(weights)  # 2.10's optimizers have none
    scale = getattr(optimizer, "scale_loss", None) or getattr(optimizer, "get_scaled_loss", None)
    unscale = getattr(optimizer, "get_unscaled_gradients", list)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = squared_error(y, model(x))
            loss = scale(loss) if scale else loss
        optimizer.apply_gradients(zip(unscale(tape.gradient(loss, weights)), weights))

    step = tf.function(step, jit_compile=jit) if traced else step
    for batch in batches(cause):
        step(*batch)
    return model.get_weights()


def mirrored(cause):
    return in_fit(cause, scope=two_replicas().scope())


def v1_model(cause, x, y):
    kernel = v1.get_variable("kernel", initializer=tf.eye(2), use_resource=bool(cause.scale))
    with tf.name_scope("planted"):
        predicted = cause.op(tf.matmul(x, kernel), x[:, :1])
    loss = squared_error(y, predicted)
    optimizer = v1.train.GradientDescentOptimizer(cause.rate)
    if cause.scale:
        api = v1.train.experimental
        optimizer = api.MixedPrecisionLossScaleOptimizer(
            optimizer, api.DynamicLossScale(cause.scale)
        )
    return kernel, loss, optimizer.minimize(loss, v1.train.get_or_create_global_step())


def session(cause):
    with tf.Graph().as_default(), v1.Session() as running:
        inputs = [v1.placeholder(tf.float32, [None, 2], name) for name in "xy"]
        kernel, _, train = v1_model(cause, *inputs)
        running.run(v1.global_variables_initializer())
        for batch in batches(cause):
            running.run(train, dict(zip(inputs, batch)))
        return [running.run(kernel)]


def estimator(cause):
    def model_fn(features, labels, mode):
        _, loss, train = v1_model(cause, features, labels)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    safesummary.configure(estimator_nan_loss="continue")
    config = tf.estimator.RunConfig(save_checkpoints_secs=None, save_summary_steps=None)
    tf.estimator.Estimator(model_fn, config=config).train(
        lambda: tf.data.Dataset.from_tensor_slices(data(cause)).batch(ROWS)
    )


MODES = {
    "fit": in_fit,
    "fit with XLA": lambda cause: in_fit(cause, jit=True),
    "function": loop,
    "XLA": lambda cause: loop(cause, jit=True),
    "eager": lambda cause: loop(cause, traced=False),
    "mirrored": mirrored,
    "session": session,
    "estimator": estimator,
}
MARKS = {"session": (), "estimator": needs_estimator}
