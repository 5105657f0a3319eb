"""Uses what 0.2.0 added, and prints what came of it. `program.json` is what 0.2.0 printed."""

import glob
import json
import sys

import numpy as np
import tensorflow as tf

import safesummary

logdir, results = sys.argv[1], {}
safesummary.install(watch=True, watch_histograms=2)


def train(name, batches, jit):
    weight, optimizer = tf.Variable([1.0, 2.0], name="w"), tf.keras.optimizers.SGD(0.125)

    @tf.function(jit_compile=jit)
    def step(x, number):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(tf.square(x * weight)))
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        tf.summary.scalar("loss", loss, number)

    writer = tf.summary.create_file_writer(f"{logdir}/{name}")
    with writer.as_default():
        for number, batch in enumerate(np.float32(batches)):
            step(batch, tf.constant(number, tf.int64))
    writer.close()
    results[name] = str(weight.numpy())


train("clean", [[1, 1]] * 4, jit=False)
train("backward", [[1, 1], [1, 1], [0, 1], *[[1, 1]] * 4], jit=True)
train("batch", [[1, 1], [np.nan, 1], *[[1, 1]] * 4], jit=False)

safesummary.configure(stop_after=2)
try:
    with tf.summary.create_file_writer(f"{logdir}/stopped").as_default():
        for number, value in enumerate([1.0, np.inf, np.inf, np.inf]):
            tf.summary.scalar("loss", value, number)
except safesummary.Diverged as error:
    results["stopped"] = [number, error.tag, error.step, error.run == f"{logdir}/stopped"]

status = safesummary.status()
nonfinite, results["dropped"] = status.nonfinite, status.dropped
results["nonfinite"] = {tag: list(seen[:3]) for tag, seen in nonfinite.items()}
results["findings"] = []
for finding in status.findings:
    update, epoch, batch, origin, culprit, layer, file, line, text, *_ = vars(finding).values()
    results["findings"].append([update, epoch, batch, origin, culprit, layer, line])
    assert file in (None, __file__) and f"update {update}" in text
results["records"] = sorted(
    f"{path.split('/')[-2]} {value.tag} {event.step} {np.round(numbers.astype(float), 4).tolist()}"
    for path in glob.glob(f"{logdir}/*/*tfevents*")
    for event in tf.compat.v1.train.summary_iterator(path)
    for value in event.summary.value
    for numbers in [tf.make_ndarray(value.tensor).ravel()[-3:]]
    if numbers.dtype != object and not value.tag.startswith("!")  # which follows the timer
)
runs = safesummary.report(logdir).runs
results["report"] = {run.name: [run.verdict, run.diverged, run.onset_step] for run in runs}
print(json.dumps(results, sort_keys=True, indent=0))
