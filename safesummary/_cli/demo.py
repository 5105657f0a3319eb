"""`safesummary demo`: one diverging model, logged in three ways, and one that survives its NaN."""

from __future__ import annotations

import gc
import importlib.util
import os
import shlex
import tempfile
from typing import Any, Callable

import numpy as np

from .. import _report
from .._api import v2 as api_v2
from .._core import ledger
from .._patches.install import install
from .._tf import IS_V1, records, tf, v1

STEPS = 80
_SIZES = (16, 512, 512, 1)
_NAMES = [f"layer{number}/{part}" for number in (1, 2, 3) for part in ("kernel", "bias")]


def run(logdir: str | None) -> int:
    if IS_V1:
        raise ValueError("the demo needs TensorFlow 2")
    logdir = logdir or tempfile.mkdtemp(prefix="safesummary-demo-")
    os.makedirs(logdir, exist_ok=True)
    tf.get_logger().setLevel("ERROR")
    _say(
        f"A three-layer network trains for {STEPS} steps while its learning rate warms up too far."
    )

    _say("\n1. Stock TensorFlow, graph API")
    _say("   " + _stock_v1())

    _say("\n2. Stock TensorFlow, TF2 API")
    if importlib.util.find_spec("tensorboard"):
        _train(tf.summary, os.path.join(logdir, "stock"))
        _say("   " + _describe_last_histogram(os.path.join(logdir, "stock")))
    else:
        _say("   It cannot log at all without TensorBoard installed.")

    _say("\n3. import safesummary as summary")
    ours = os.path.join(logdir, "safesummary")
    _train(api_v2, ours)
    _say(f"   Finished all {STEPS} steps. {_describe_last_histogram(ours)}")

    _say(f"\n$ safesummary report {shlex.quote(ours)}")
    _report.run(ours)

    _say("\n4. safesummary run --watch, on a Keras model that learns distances between pairs")
    with install(watch=True):
        _say("   " + _train_on_pairs())

    gc.collect()  # or the next finding would tell its optimizer from that of the last model
    _say("\n5. safesummary run --bad-update skip, on the same model")
    with install(bad_update="skip"):
        _say("   " + _train_on_pairs())

    _say(f"\nThe logs are in {logdir}. To see them:\n  tensorboard --logdir {shlex.quote(logdir)}")
    ledger.reset()  # the report has said what the digest would
    return 0


def _say(text: str) -> None:
    print(text, flush=True)


def _model() -> tuple[list[Any], Callable[[Any], tuple[Any, Any]]]:
    """The weights, and a function from a step to its loss and its update."""
    random = np.random.RandomState(0)
    inputs = random.randn(128, _SIZES[0]).astype(np.float32)
    targets = np.sin(inputs[:, :1]) + inputs[:, 1:2] * inputs[:, 2:3]
    weights = []
    for fan_in, fan_out in zip(_SIZES, _SIZES[1:]):
        kernel = random.randn(fan_in, fan_out) / np.sqrt(fan_in)
        weights += [tf.Variable(kernel, dtype=tf.float32), tf.Variable(tf.zeros([fan_out]))]

    def train(step: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            outputs = inputs @ weights[0] + weights[1]
            for kernel, bias in zip(weights[2::2], weights[3::2]):
                outputs = tf.nn.leaky_relu(outputs) @ kernel + bias
            loss = tf.reduce_mean(tf.square(outputs - targets))
        rate = 1e-3 * 1.12 ** tf.cast(step, tf.float32)
        gradients = tape.gradient(loss, weights)
        return loss, [w.assign_sub(rate * g, read_value=False) for w, g in zip(weights, gradients)]

    return weights, train


def _stock_v1() -> str:
    with tf.Graph().as_default(), v1.Session() as session:
        weights, train = _model()
        current = v1.placeholder(tf.int64, [])
        _, update = train(current)
        merged = v1.summary.merge([v1.summary.histogram(*pair) for pair in zip(_NAMES, weights)])
        session.run(v1.global_variables_initializer())
        for step in range(STEPS):
            session.run(update, {current: step})
            try:
                session.run(merged)
            except tf.errors.InvalidArgumentError as error:
                line = next(text for text in error.message.split("\n") if "in summary" in text)
                return f"Crashed at step {step}: InvalidArgumentError: {line.strip()}"
    return "The model did not diverge on this machine."


def _train(summary: Any, logdir: str) -> None:
    weights, train = _model()

    @tf.function(autograph=False)
    def train_and_log(step: Any) -> None:
        loss, _ = train(step)
        summary.scalar("loss", loss, step)
        for name, weight in zip(_NAMES, weights):
            if name.endswith("kernel"):
                summary.histogram(name, weight, step)

    with summary.create_file_writer(logdir).as_default():
        for step in range(STEPS):
            train_and_log(tf.constant(step, tf.int64))


def _train_on_pairs() -> str:
    """The two halves of one pair are equal, and nothing else is wrong."""
    keras = tf.keras

    class Distance(keras.layers.Layer):  # type: ignore[name-defined]
        def call(self, a: Any, b: Any) -> Any:
            return tf.sqrt(tf.reduce_sum(tf.square(a - b), -1))

    keras.utils.set_random_seed(0)
    first, second = np.random.randn(2, 512, 8).astype(np.float32)
    second[400] = first[400]
    inputs = [keras.Input([8]), keras.Input([8])]
    embed = keras.layers.Dense(4)
    model = keras.Model(inputs, Distance(name="distance")(*map(embed, inputs)))
    model.compile("adam", "mse")
    model.fit([first, second], np.ones(512), shuffle=False, verbose=0)
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        return "The update was applied, so the model's weights are now NaN."
    skipped = ledger.status().skipped_updates
    return f"The model lost {skipped} of its 16 updates, and all its weights are finite."


def _describe_last_histogram(logdir: str) -> str:
    tag = "layer2/kernel"
    path = os.path.join(logdir, max(os.listdir(logdir)))
    events = map(v1.Event.FromString, records.read(path))
    step, tensor = [(e.step, v.tensor) for e in events for v in e.summary.value if v.tag == tag][-1]
    table = tf.make_ndarray(tensor)
    edges = f"edges from {table[0, 0]:.3g} to {table[-1, 1]:.3g}"
    return f"The last histogram of {tag}, at step {step}, has {edges}."
