"""One `tf.function` that logs many summaries: the time to trace it, and to call it."""

import os
import time

import numpy as np
import tensorflow as tf

import safesummary

from . import resources, timing

# The weights of a three-block transformer. With their gradients: 112 tensors of 4.7M values.
_BLOCK = [1 << 16] * 4 + [1 << 18] * 2 + [1024] + [256] * 9
SIZES = 2 * (3 * _BLOCK + [1 << 14, 256, 2560, 10, 256, 256, 256, 256])
APIS = {"safesummary": safesummary, "stock": tf.summary}


def logger(summary, kind, tensors, step, **options):
    def log():
        for index, tensor in enumerate(tensors):
            getattr(summary, kind)(f"tensor/{index}", tensor, step)

    return tf.function(log, **options)


def compiled(logdir, count):
    """Small histograms under XLA, as a ResNet-50 has them, beside writing as many bare records."""
    step = tf.Variable(0, dtype=tf.int64)
    writer = safesummary.create_file_writer(logdir)
    tensors = [tf.Variable(tf.random.normal([64 << index % 6])) for index in range(count)]
    function = logger(safesummary, "histogram", tensors, step, jit_compile=True)
    bare = tf.io.TFRecordWriter(os.path.join(logdir, "bare"))
    records = [bytes(800), bytes(80)] * count

    def log():
        with writer.as_default():
            function()

    def write():
        for record in records:
            bare.write(record)
        bare.flush()

    case = f"calling and flushing {count} small histograms, XLA"
    first = timing.seconds(log)
    times = timing.race({"safesummary": log, "bare writes": write}, 1 if count < 10 else 21)
    times["safesummary"]["first_ms"] = 1e3 * first
    return [{"case": case, "contender": name, **row} for name, row in times.items()]


def measure(logdir, quick):
    sizes = SIZES[5:8] if quick else SIZES
    step = tf.Variable(0, dtype=tf.int64)
    inputs = {
        "scalar": [tf.Variable(1.0) for _ in range(3 if quick else 120)],
        "histogram": [tf.Variable(tf.random.normal([size])) for size in sizes],
    }
    writers = {name: api.create_file_writer(logdir) for name, api in APIS.items()}

    def caller(name, kind, tensors):
        """A warm action, and the seconds that tracing took."""
        writers[name].set_as_default()
        function = logger(APIS[name], kind, tensors, step)
        start = time.perf_counter()
        function.get_concrete_function()
        traced = time.perf_counter() - start

        def action():
            writers[name].set_as_default()
            function()

        action()
        return action, traced

    for kind, tensors in inputs.items():
        what = f"{len(tensors)} {kind}s"
        actions = {}
        for name in APIS:
            caller(name, kind, tensors[-2:])  # neither pays for imports or AutoGraph
            actions[name], traced = caller(name, kind, tensors)
            yield {"case": f"tracing {what}", "contender": name, "ms": 1e3 * traced}
        if kind == "histogram":
            whole = [tf.Variable(tf.random.normal([int(np.sum(sizes))]))]
            actions["as one tensor"], _ = caller("safesummary", kind, whole)
        for name, times in timing.race(actions, 1 if quick else 15, resources.sync).items():
            yield {"case": f"calling {what}", "contender": name, **times}
    yield from compiled(logdir, 4 if quick else 400)
