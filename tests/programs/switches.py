"""Logs in every mode with TensorFlow's process-wide switches thrown. They cannot be undone."""

import sys

import numpy as np
import tensorflow as tf

import safesummary
import safesummary.v1
from safesummary._measure import host, rows

tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode=sys.argv[2])
tf.config.experimental.enable_op_determinism()
tf.config.optimizer.set_jit(True)
tf.config.set_soft_device_placement(False)
tf.compat.v1.disable_control_flow_v2()
tf.compat.v1.disable_tensor_equality()

LARGE = np.append(np.arange(40_000) % 256 / 255, np.nan).astype(np.float32)


def log(api, mode, **step):
    values = tf.constant(LARGE)
    api.histogram(f"{mode}/small", values[-4:], **step)
    api.histogram(f"{mode}/large", values, **step)
    api.histogram(f"{mode}/whole", tf.range(9), **step)
    api.scalar(f"{mode}/scalar", values[-1], **step)
    if mode != "xla":
        api.image(f"{mode}/image", tf.reshape(values[-4:], [1, 2, 2, 1]), **step)
        api.audio(f"{mode}/audio", tf.reshape(values[-4:], [1, 4, 1]), 8000, **step)


with safesummary.create_file_writer(sys.argv[1]).as_default():
    log(safesummary, "eager", step=0)
    for mode in ("function", "xla"):
        tf.function(log, jit_compile=mode == "xla")(safesummary, mode, step=0)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    log(safesummary.v1, "session")
    with safesummary.v1.FileWriter(sys.argv[1]) as writer:
        writer.add_summary(session.run(safesummary.v1.merge_all()), 0)

for_a_gpu = tf.function(lambda x: rows.binned([x, x], 30), jit_compile=True)(tf.constant(LARGE))
assert (for_a_gpu.numpy() == host.binned(LARGE[None], 30).pack()).all()
assert not safesummary.status().dropped
