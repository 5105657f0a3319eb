"""Writes a watched log for each verdict. Old releases ran this to make `fixtures/verdicts`."""

import contextlib
import sys

import numpy as np
import tensorflow as tf

import safesummary

SOUND = [0.01] * 3
ONE_BAD = [*SOUND, np.nan, *SOUND]
WATCH = {"watch": True}
SKIP = {"bad_update": "skip"}
STOP = {"bad_update": "stop"}

# Each name is the verdict, and then the ending. Each attempt is its options and its loss factors.
RUNS = {
    "clean": [(WATCH, SOUND)],
    "lasting": [(WATCH, ONE_BAD)],
    "undecided": [(WATCH, ONE_BAD[:4])],
    "undecided, stopped by --stop-after": [({**WATCH, "stop_after": 2}, ONE_BAD)],
    "abandoned": [(WATCH, ONE_BAD), (WATCH, SOUND * 3)],
    "survived": [(SKIP, ONE_BAD)],
    "flagged, stopped by --bad-update": [(STOP, ONE_BAD)],
    "flagged, skipping": [(SKIP, [*SOUND, *[np.nan] * 4])],
    "flagged, blown up": [(SKIP, [*SOUND, *[505.0] * 9, 1e4, 1e-3])],
    "abandoned, restarted": [(STOP, ONE_BAD), (STOP, SOUND * 3)],
}


def train(directory, factors):
    weight = tf.Variable([1.0, 1.0])
    optimizer = tf.keras.optimizers.SGD(0.1)
    writer = tf.summary.create_file_writer(directory)
    with contextlib.suppress(safesummary.Diverged), writer.as_default():
        for factor in factors:
            with tf.GradientTape() as tape:
                loss = factor * tf.reduce_sum(weight * weight)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    writer.close()


for name, attempts in RUNS.items():
    for options, factors in attempts:
        if "bad_update" not in options or safesummary.__version__ >= "0.3":
            safesummary.reset()
            with safesummary.install(**options):
                train(f"{sys.argv[1]}/{name.replace(' ', '_')}", factors)
