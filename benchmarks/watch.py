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
ROUNDS = 101
ROUND_SECONDS = 0.1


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


def seconds(contender, step, repeat=1):
    with _as(contender):
        return timing.seconds(step, repeat, resources.sync)


def compare(steps, rounds, repeat=1):
    """Times the contenders in turn, and compares each with the others of the same round."""
    names = list(steps)
    times = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(1e3 * seconds(name, steps[name], repeat))
    for name, own in times.items():
        rival = "safesummary" if name == "skip" else "unwatched"
        ratios = {}
        if name != rival and rival in times:
            ratios = {"rival": rival, "over_rival": _ratio(own, times[rival])}
        yield {"contender": name, **ratios, **timing.summarise(own)}


def _ratio(own, others):
    """The median of the ratios, and the ends of its 95% confidence interval."""
    ratios = sorted(one / other for one, other in zip(own, others))
    outside = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]


def measure(logdir, quick, model, ways=tuple(WAYS)):
    network, batch = MODELS[model](quick)
    size = f"{network.count_params() / 1e6:.1f}M parameters"
    with safesummary.install(watch=True), safesummary.create_file_writer(logdir).as_default():
        for way in ways:
            # So that no contender pays for starting TensorFlow or safesummary.
            seconds("safesummary", stepper(network, batch, False, WAYS[way]))
            names = [name for name in OPTIONS if not way or name != "check_numerics"]
            steps = {name: stepper(network, batch, False, WAYS[way]) for name in names}
            first = {name: seconds(name, step) for name, step in steps.items()}
            repeat = max(1, round(ROUND_SECONDS / seconds("unwatched", steps["unwatched"])))
            rounds = 1 if quick else ROUNDS
            for row in compare(steps, rounds, repeat):
                case = f"{model} ({size}){way}"
                yield {"case": case, "first_ms": 1e3 * first[row["contender"]], **row}
