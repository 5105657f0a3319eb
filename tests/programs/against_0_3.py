"""Uses what 0.3.0 added, and prints what came of it. `program.json` is what 0.3.0 printed."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

import safesummary

logdir, results = sys.argv[1], {}


def train(name, batches, **options):
    safesummary.reset()
    safesummary.install(**{"watch": True, "bad_update": "apply", "save_findings": None, **options})
    weight, optimizer = tf.Variable([1.0, 2.0], name="w"), tf.keras.optimizers.SGD(0.125)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x * weight)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    stopped = None
    writer = tf.summary.create_file_writer(f"{logdir}/{name}")
    try:
        with writer.as_default():
            for batch in np.float32(batches):
                step(batch)
                safesummary.status()
    except safesummary.Diverged as error:
        stopped = [error.tag, error.step, error.finding.culprit]
    writer.close()
    status = safesummary.status()
    findings = [[*list(vars(found).values())[:6], str(found.inputs)] for found in status.findings]
    results[name] = [str(weight.numpy()), stopped, status.skipped_updates, findings]


BATCHES = [[1, 1], [np.nan, 1], *[[1, 1]] * 4]
train("applied", BATCHES)
train("skipped", BATCHES, bad_update="skip")
train("stopped", BATCHES, bad_update="stop")
train("saving", BATCHES, save_findings=f"{logdir}/findings")
results["saved"] = sorted(os.listdir(f"{logdir}/findings/update-2"))
results["report"] = {
    run.name: [run.verdict, run.diverged, run.watched, run.skipped_updates]
    for run in safesummary.report(logdir).runs
}
print(json.dumps(results, sort_keys=True, indent=0))
