"""Uses what 0.1.0 offered, and prints what came of it. `program.json` is what 0.1.0 printed."""

import glob
import hashlib
import json
import sys

import numpy as np
import tensorflow as tf

import safesummary
import safesummary.v1

logdir, results = sys.argv[1], {}
values = np.array([1, 2, 4, np.nan, np.inf], np.float32)


def log(prefix, x, step):
    safesummary.histogram(f"{prefix}/weights", x, step, buckets=4, description="some")
    safesummary.histogram(f"{prefix}/clean", x[:3], step=step)
    safesummary.scalar(f"{prefix}/loss", x[step], step)


with safesummary.create_file_writer(f"{logdir}/tf2", max_queue=3).as_default():
    for mode, function in {
        "eager": log,
        "function": tf.function(log),
        "xla": tf.function(log, jit_compile=True),
    }.items():
        for step in (2, 3, 1):
            function(mode, tf.constant(values), tf.constant(step, tf.int64))
    calls = [safesummary.scalar("lone", x, 0) for x in (np.nan, None, [1, 2], [3])]
    results["returned"] = [bool(x) for x in (*calls, safesummary.text("note", "hello", 0))]

safesummary.configure(fraction="nonfinite", keep_nonfinite_scalars=True)
with safesummary.install(stop_after=2), tf.summary.create_file_writer(
    f"{logdir}/ends"
).as_default():
    try:
        for step, loss in enumerate([1.0, np.inf, np.inf, np.inf]):
            tf.summary.scalar("loss", loss, step)
    except safesummary.Diverged as error:
        results["stopped"] = [step, isinstance(error, RuntimeError)]

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    safesummary.v1.histogram("graph", values, family="old")
    with safesummary.v1.FileWriter(f"{logdir}/v1") as writer:
        writer.add_summary(session.run(safesummary.v1.merge_all()), 7)

results["stats"] = [float(x) for x in safesummary.stats(values)]
status = safesummary.status()
nonfinite, results["dropped"] = status.nonfinite, status.dropped
results["nonfinite"] = {tag: list(seen) for tag, seen in nonfinite.items()}
results["records"] = sorted(
    f"{value.tag} {event.step} {hashlib.sha256(value.SerializeToString()).hexdigest()[:8]}"
    for path in glob.glob(f"{logdir}/*/*tfevents*")
    for event in tf.compat.v1.train.summary_iterator(path)
    for value in event.summary.value
)
print(json.dumps(results, sort_keys=True))
