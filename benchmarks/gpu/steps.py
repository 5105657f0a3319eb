"""What logging adds to the training step of a real model, in a loop and through Keras' `fit`."""

import contextlib
import functools
import pathlib
import tempfile
import time
from typing import NamedTuple

import keras
import tensorflow as tf

import safesummary

from .. import resources, timing
from . import models

STEPS = 30
ROUNDS = 3


class Logging(NamedTuple):
    loss: bool = False
    histograms: bool = False
    """Of every weight and gradient."""
    watch: bool = False


CONTENDERS = {
    "no logging": (Logging(), 1),
    "the loss": (Logging(loss=True), 1),
    "everything": (Logging(loss=True, histograms=True), 1),
    "everything every 100": (Logging(loss=True, histograms=True), 100),
    "watch": (Logging(watch=True), 1),
}
"""What each logs, and every how many steps. Those that log the same share one trace."""


class LoggingAdam(keras.optimizers.Adam):
    """The optimizer is where a loop and Keras' own `train_step` both show their gradients."""

    logs = False

    def apply(self, grads, trainable_variables=None):
        for index, pair in enumerate(zip(trainable_variables, grads)) if self.logs else ():
            safesummary.histogram(f"weight/{index}", pair[0])
            safesummary.histogram(f"gradient/{index}", pair[1])
        return super().apply(grads, trainable_variables)


def _loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _loop(network, optimizer, batch, logging, jit):
    step = tf.Variable(0, dtype=tf.int64)
    every = tf.Variable(1, dtype=tf.int64)
    weights = network.trainable_variables
    loss_of = _loss()

    @tf.function(jit_compile=jit)
    def train(inputs, labels):
        with tf.GradientTape() as tape:
            loss = loss_of(labels, network(inputs, training=True))
        gradients = tape.gradient(loss, weights)
        step.assign_add(1)
        with safesummary.record_if(step % every == 0 if logging.histograms else True):
            if logging.loss:
                safesummary.scalar("loss", loss)
            optimizer.apply(gradients, weights)

    def run(writer, logdir, steps, period):
        every.assign(period)
        with writer.as_default(step):
            resources.sync()
            start = time.perf_counter()
            for _ in range(steps):
                train(*batch)
        return start

    return run


def _fit(network, optimizer, batch, logging):
    model = keras.Model(network.inputs[0], network.outputs[0])
    model.compile(optimizer, _loss())  # Keras turns XLA on where it sees a GPU
    data = tf.data.Dataset.from_tensors(batch).repeat().prefetch(2)

    def run(writer, logdir, steps, period):
        starts = []

        def begin(epoch, logs=None):
            resources.sync()
            starts.append(time.perf_counter())

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        if logging.loss:
            callbacks += [
                keras.callbacks.TensorBoard(logdir, write_graph=False, update_freq=period)
            ]
        with writer.as_default():
            model.fit(data, steps_per_epoch=steps, callbacks=callbacks, verbose=0, shuffle=False)
        return starts[0]

    return run


MODES = {
    "XLA": functools.partial(_loop, jit=True),
    "no XLA": functools.partial(_loop, jit=False),
    "fit": _fit,
}


def _check(logdir, logging):
    """A contender that logs less than it claims would look fast."""
    files = pathlib.Path(logdir).rglob("*tfevents*")
    written = b"".join(path.read_bytes() for path in files)
    found = Logging(
        b"loss" in written and not logging.watch, b"gradient/0" in written, b"watch/" in written
    )
    if found != logging:
        raise RuntimeError(f"{logging} wrote {found}")


def measure(logdir, quick, alone, model, mode):
    gpus = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    if details.get("compute_capability", (0,)) >= (8,):
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    network, *batch = models.BY_NAME[model](quick)
    optimizer = LoggingAdam(1e-5)
    optimizer.build(network.trainable_variables)

    @functools.lru_cache(maxsize=None)
    def trainer(logging):
        own = tempfile.mkdtemp(dir=logdir)
        run = MODES[mode](network, optimizer, tuple(batch), logging)
        return run, safesummary.create_file_writer(own), own

    def step_ms(name, steps):
        """The time ends when the device is idle and the writer has been flushed."""
        logging, period = CONTENDERS[name]
        run, writer, own = trainer(logging)
        optimizer.logs = logging.histograms
        with safesummary.install(watch=logging.watch) if any(logging) else contextlib.nullcontext():
            start = run(writer, own, steps, period)
            writer.flush()
            resources.sync()
            return 1e3 * (time.perf_counter() - start) / steps

    first = {name: 2 * step_ms(name, 2) for name in CONTENDERS}
    times = {name: [] for name in CONTENDERS}
    with alone():
        for _ in range(1 if quick else ROUNDS):
            for name, (_, period) in CONTENDERS.items():
                times[name].append(step_ms(name, max(period, 2 if quick else STEPS)))
        memory = {
            name: resources.extra_mb(functools.partial(step_ms, name, 2))
            for name, (_, period) in CONTENDERS.items()
            if period == 1
        }
    for name, (logging, _) in CONTENDERS.items():
        _check(trainer(logging)[2], logging)
        once = {"first_ms": first[name], "extra_mb": memory[name]} if name in memory else {}
        yield {
            "case": f"{model}, {mode}",
            "contender": name,
            **timing.summarise(times[name]),
            **once,
        }
