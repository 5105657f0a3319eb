"""A simulation, on the CPU: how long a card would stand idle because our thread holds the GIL.

The loop waits for its device at each step, as Keras' `fit` does, and a sleep stands for the device.
The card is idle from the end of that sleep until the loop's own Python has reached the next step.
"""

import contextlib
import statistics
import time
from unittest import mock

import tensorflow as tf

import safesummary
from safesummary._live import ring, worker

STEP_SECONDS = 0.02
OPS_BETWEEN_STEPS = 5


def idle_seconds(log, steps):
    one = tf.ones([])
    idle = []
    for step in tf.unstack(tf.range(steps, dtype=tf.int64)):
        done = time.perf_counter() + STEP_SECONDS
        log(step)
        time.sleep(max(0, done - time.perf_counter()))
        for _ in range(OPS_BETWEEN_STEPS):
            (one + one).numpy()
        idle.append(time.perf_counter() - done)
    safesummary.status()
    return statistics.mean(idle)


def measure(logdir, quick):
    count = 4 if quick else 400
    tensors = [tf.random.normal([60 + index % 7]) for index in range(count)]

    @tf.function(jit_compile=True, autograph=False)
    def log(step):
        for index, tensor in enumerate(tensors):
            safesummary.histogram(f"tensor/{index}", tensor, step)

    contenders = {
        "no logging": (lambda step: None, contextlib.nullcontext()),
        "safesummary": (log, contextlib.nullcontext()),
        "if its thread kept the GIL": (log, mock.patch.object(worker, "give_way", lambda: None)),
    }
    times = {name: [] for name in contenders}
    with safesummary.create_file_writer(logdir).as_default():
        idle_seconds(log, 2)
        for each in ring.all_rings():  # so that the step behaves as it does on a card
            each.is_on_host = False
        for _ in range(1 if quick else 41):
            for name, (step, setting) in contenders.items():
                with setting:
                    times[name].append(idle_seconds(step, 3 if quick else 25))
    for name, samples in times.items():
        added = [one - other for one, other in zip(samples, times["no logging"])]
        yield {
            "case": f"{count} histograms",
            "contender": name,
            "ms": 1e3 * statistics.median(samples),
            "share": statistics.median(added) / STEP_SECONDS,
        }
