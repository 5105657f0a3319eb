"""A v1 graph with many histograms: the time to build it, and to run it for the first time."""

import numpy as np
import tensorflow as tf

import safesummary.v1

from . import timing

v1 = tf.compat.v1


def measure(logdir, quick, histograms):
    sizes = np.geomspace(16, 1 << 19, histograms).astype(int)
    for name, summary in (("safesummary", safesummary.v1), ("stock", v1.summary)):
        with tf.Graph().as_default(), v1.Session() as session:
            weights = [v1.Variable(tf.random.normal([size])) for size in sizes]
            session.run(v1.global_variables_initializer())

            def build(summary=summary, weights=weights):
                for weight in weights:
                    summary.histogram("h", weight)
                v1.add_to_collection("merged", summary.merge_all())

            def run(session=session):
                session.run(v1.get_collection("merged"))

            for stage, action in (("build", build), ("first run", run), ("second run", run)):
                case = f"{histograms} histograms, {stage}"
                yield {"case": case, "contender": name, "ms": 1e3 * timing.seconds(action)}
