"""What `watch` adds to Keras' `evaluate` and `predict`, and what it and `skip` add to `fit`."""

import functools

import keras
import tensorflow as tf

import safesummary

from . import watch

BATCHES = 10
ROUNDS = 41


def measure(logdir, quick, model):
    network, batch = watch.MODELS[model](quick)
    data = tf.data.Dataset.from_tensors((batch, tf.range(len(batch)) % 10)).repeat(BATCHES)

    def contender(call):
        own = keras.Model(network.inputs[0], network.outputs[0])  # which is traced for itself
        own.compile(keras.optimizers.SGD(1e-3), keras.losses.SparseCategoricalCrossentropy(True))
        more = {"shuffle": False} if call == "fit" else {}
        return functools.partial(getattr(own, call), data, verbose=0, **more)

    with safesummary.install(watch=True), safesummary.create_file_writer(logdir).as_default():
        for call in ("evaluate", "predict", "fit"):
            names = ["unwatched", "safesummary", *(["skip"] if call == "fit" else [])]
            steps = {name: contender(call) for name in names}
            for name, step in steps.items():
                watch.seconds(name, step)
            for row in watch.compare(steps, 1 if quick else ROUNDS):
                yield {"case": f"{model}, {call} of {BATCHES} batches", **row}
