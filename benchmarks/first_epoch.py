"""The first pass over tensors that all differ in size, with tracing and compilation."""

import numpy as np
import tensorflow as tf

import safesummary

from . import resources, timing


def measure(logdir, quick, mode, tensors):
    sizes = np.geomspace(1 << 10, 1 << (16 if quick else 20), tensors).astype(int)
    data = [tf.random.normal([size]) for size in np.random.default_rng(0).permutation(sizes)]
    # We go first, so that any start-up cost which both would pay is ours.
    for name, summary in (("safesummary", safesummary), ("stock", tf.summary)):

        def epoch(summary=summary):
            def log(values):
                summary.histogram("h", values, 0)

            if mode == "function":
                log = tf.function(log, input_signature=[tf.TensorSpec([None])])
            with summary.create_file_writer(logdir).as_default():
                for values in data:
                    log(values)

        elapsed = timing.seconds(epoch, 1, resources.sync)
        yield {"case": f"{tensors} sizes, {mode}", "contender": name, "ms": 1e3 * elapsed}
