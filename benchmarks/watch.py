"""What `watch` adds to a healthy step, beside `tf.debugging.enable_check_numerics()`."""

import contextlib

import keras
import tensorflow as tf

import safesummary

from . import resources, timing, training

MODELS = {"convolutional": training._convolutional, "transformer": training._transformer}


@contextlib.contextmanager
def _check_numerics():
    tf.debugging.enable_check_numerics()
    try:
        yield
    finally:
        tf.debugging.disable_check_numerics()


CONTENDERS = {
    "unwatched": contextlib.nullcontext,
    "safesummary": lambda: safesummary.install(watch=True),
    "check_numerics": _check_numerics,
}
"""Each takes effect while the step is traced, and stays in its graph."""


def stepper(network, batch, jit):
    optimizer, weights = keras.optimizers.SGD(1e-3), network.trainable_variables
    optimizer.build(weights)
    labels = tf.range(len(batch)) % 10

    @tf.function(jit_compile=jit)
    def train(inputs):
        with tf.GradientTape() as tape:
            logits = network(inputs, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return lambda: train(batch)


def measure(logdir, quick, model):
    network, batch = MODELS[model](quick)
    size = f"{network.count_params() / 1e6:.1f}M parameters"
    with safesummary.create_file_writer(logdir).as_default():
        for jit in (False, True):
            stepper(network, batch, jit)()  # so that no contender pays for starting TensorFlow
            steps, first = {}, {}
            for name, switched_on in CONTENDERS.items():
                if not (jit and name == "check_numerics"):  # it does not compile
                    steps[name] = stepper(network, batch, jit)
                    with switched_on():
                        first[name] = timing.seconds(steps[name], 1, resources.sync)
            for name, times in timing.race(steps, 1 if quick else 61, resources.sync).items():
                case = f"{model} ({size}){', XLA' if jit else ''}"
                yield {"case": case, "contender": name, "first_ms": 1e3 * first[name], **times}
