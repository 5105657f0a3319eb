"""Memory over a long run, on a healthy disk and on one that takes nothing."""

import os

import numpy as np
import tensorflow as tf

import safesummary

from . import resources


def measure(logdir, quick, steps, faulty):
    if faulty:
        open(os.path.join(logdir, "file"), "w").close()
        logdir = os.path.join(logdir, "file", "logs")
    clean = tf.random.normal([256])
    dirty = tf.constant([np.nan, 1.0])

    def log(tag, step):
        safesummary.histogram(tag, clean, step)
        safesummary.histogram(f"{tag}/dirty", dirty, step)

    in_graph = tf.function(log)
    compiled = tf.function(log, jit_compile=True)
    resident = []
    with safesummary.create_file_writer(logdir).as_default():
        for number in range(1, steps + 1):
            step = tf.constant(number, tf.int64)
            (log, in_graph, compiled)[number % 3](f"mode{number % 3}", step)
            if number % (steps // 5) == 0:
                resident.append(resources.resident_mb())
    dropped = sum(safesummary.status().dropped.values())
    disk = "unwritable" if faulty else "healthy"
    yield {"case": f"{steps:,} steps, {disk} disk", "resident_mb": resident, "dropped": dropped}
