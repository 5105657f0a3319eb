"""What `watch` and `bad_update="skip"` add to a healthy step, beside `enable_check_numerics()`."""

import contextlib
import statistics

import keras
import tensorflow as tf

import safesummary

from . import resources, timing, training

MODELS = {"convolutional": training._convolutional, "transformer": training._transformer}
WAYS = {
    "": tf.function,
    ", XLA": tf.function(jit_compile=True),
    ", eager": lambda step: step,
}
OPTIONS = {
    "unwatched": {"disable": True},
    "safesummary": {},
    "skip": {"bad_update": "skip"},
    "check_numerics": {"disable": True},
}
ROUNDS = 33
ROUND_SECONDS = 0.2


@contextlib.contextmanager
def _as(contender):
    """A traced step keeps what it was traced with, and an eager one needs it at each call."""
    safesummary.configure(**{"disable": False, "bad_update": "apply", **OPTIONS[contender]})
    if contender == "check_numerics":
        tf.debugging.enable_check_numerics()
    try:
        yield
    finally:
        if contender == "check_numerics":
            tf.debugging.disable_check_numerics()
        safesummary.configure(disable=False)


def stepper(network, batch, jit, wrap=None):
    optimizer = keras.optimizers.SGD(1e-3)
    weights = network.trainable_variables
    optimizer.build(weights)
    labels = tf.range(len(batch)) % 10

    def train(inputs):
        with tf.GradientTape() as tape:
            logits = network(inputs, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    step = (wrap or tf.function(jit_compile=jit))(train)
    return lambda: step(batch)


def _seconds(contender, step, repeat=1):
    with _as(contender):
        return timing.seconds(step, repeat, resources.sync)


def measure(logdir, quick, model, ways=tuple(WAYS)):
    network, batch = MODELS[model](quick)
    size = f"{network.count_params() / 1e6:.1f}M parameters"
    with safesummary.install(watch=True), safesummary.create_file_writer(logdir).as_default():
        for way in ways:
            # So that no contender pays for starting TensorFlow or safesummary.
            _seconds("safesummary", stepper(network, batch, False, WAYS[way]))
            names = [name for name in OPTIONS if not way or name != "check_numerics"]
            steps = {name: stepper(network, batch, False, WAYS[way]) for name in names}
            first = {name: _seconds(name, step) for name, step in steps.items()}
            repeat = max(1, round(ROUND_SECONDS / _seconds("unwatched", steps["unwatched"])))
            times = {name: [] for name in names}
            for turn in range(1 if quick else ROUNDS):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    times[name].append(1e3 * _seconds(name, steps[name], repeat))
            for name, own in times.items():
                ratios = [one / other for one, other in zip(own, times["unwatched"])]
                yield {
                    "case": f"{model} ({size}){way}",
                    "contender": name,
                    "first_ms": 1e3 * first[name],
                    "over_unwatched": statistics.median(ratios),
                    **timing.summarise(own),
                }
