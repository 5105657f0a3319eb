"""Trains as one of two local workers, of which only the second has a NaN in its third batch."""

import json

import numpy as np
import tensorflow as tf

import safesummary

strategy = tf.distribute.MultiWorkerMirroredStrategy()
safesummary.install()
with strategy.scope():
    weight, optimizer = tf.Variable([1.0, 1.0]), tf.keras.optimizers.SGD(0.01)
    optimizer.build([weight])


def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * x)
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])


train = tf.function(lambda x: strategy.run(step, (x,)))
batches = np.ones([6, 2], np.float32)
if strategy.cluster_resolver.task_id == 1:
    batches[2, 0] = np.nan
calls = 0
try:
    for batch in batches:
        train(tf.constant(batch))
        calls += 1
except safesummary.Diverged:
    pass
status = safesummary.status()
print(json.dumps([calls, weight.numpy().tolist(), status.skipped_updates, len(status.findings)]))
