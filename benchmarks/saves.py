"""The time of a checkpoint's first save and of its later ones, under `install()` and on stock."""

import gc
import itertools
import os

import tensorflow as tf

import safesummary

from . import timing

v1 = tf.compat.v1


def _shapes(layers):
    """Kernels of several widths, each with its bias."""
    widths = [32 * (1 + layer // 15) for layer in range(layers + 1)]
    return [([wide, wider], [wider]) for wide, wider in zip(widths, widths[1:])]


def _saver(path, layers):
    with tf.Graph().as_default():
        x = tf.ones([1, 32])
        for kernel, bias in _shapes(layers):
            x = tf.tanh(x @ v1.Variable(tf.ones(kernel)) + v1.Variable(tf.zeros(bias)))
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(x))
        saver = v1.train.Saver()
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    steps = itertools.count()

    def save():
        with session.graph.as_default():
            saver.save(session, path, next(steps))

    return save


def _manager(path, layers):
    shapes = [shape for layer in _shapes(layers) for shape in layer] * 3  # as with Adam's slots
    saved = tf.train.Checkpoint(weights=[tf.Variable(tf.ones(shape)) for shape in shapes])
    manager = tf.train.CheckpointManager(saved, path, 5)
    return lambda: manager.save()


def _keras(path, layers):
    dense = [tf.keras.layers.Dense(bias[0]) for _, bias in _shapes(layers)]
    model = tf.keras.Sequential([tf.keras.Input([32]), *dense])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    callback = tf.keras.callbacks.ModelCheckpoint(path + ".weights.h5", save_weights_only=True)
    callback.set_model(model)
    return lambda: callback.on_epoch_end(0, {})


def measure(logdir, quick):
    layers, rounds = (4, 1) if quick else (120, 3)
    ways = {"Saver": _saver}
    if tf.executing_eagerly():
        ways.update(CheckpointManager=_manager, ModelCheckpoint=_keras)
    for way, build in ways.items():
        build(os.path.join(logdir, f"{way}-warm"), 1)()
        times = {}
        for number, name in itertools.product(range(rounds), ("safesummary", "stock")):
            save = build(os.path.join(logdir, f"{way}-{name}-{number}"), layers)
            with safesummary.install(disable=name == "stock"):
                for stage in ("first", "later", "later"):
                    gc.collect()  # or the graphs of earlier rounds are collected on the clock
                    times.setdefault((stage, name), []).append(1e3 * timing.seconds(save))
        for (stage, name), samples in times.items():
            yield {"case": f"{way}, {stage} save", "contender": name, **timing.summarise(samples)}
