"""Logs under the real hooks of four trackers, and prints what their mock runs have heard.

No service of theirs is started, their telemetry is off, and the process can open no connection.
"""

import json
import os
import socket
import sys
from unittest import mock

os.environ.update(
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    CLEARML_OFFLINE_MODE="1",
    COMET_ERROR_TRACKING_ENABLE="false",
)
socket.socket.connect = socket.getaddrinfo = mock.Mock(side_effect=OSError("no connections"))
way, logs = sys.argv[1:]

import safesummary

if way == "install first":
    safesummary.install()

import comet_ml  # it hooks the import of TensorFlow, so it must come first

# isort: split
import keras
import numpy as np
import tensorflow as tf
import wandb
import wandb.integration.tensorboard
from clearml.binding.frameworks.tensorflow_bind import TensorflowBinding
from neptune_tensorboard.integration.tensorflow_integration import patch_tensorflow

heard = {name: [] for name in ("wandb", "clearml", "comet", "neptune")}


def hear(tracker, *what):
    def plain(thing):
        if tf.is_symbolic_tensor(thing):
            return "symbolic"
        return str(np.asarray(thing).tolist()).replace(logs, "")

    heard[tracker].append(" ".join(map(plain, what)))


wandb.run = mock.Mock(_tensorboard_callback=lambda logdir, **_: hear("wandb", logdir))
wandb.integration.tensorboard.patch(root_logdir=logs)

task = mock.Mock()
logger = task.get_logger()
logger._get_tensorboard_auto_group_scalars.return_value = False
logger._get_tensorboard_single_series_per_graph.return_value = False
logger._get_tensorboard_series_prefix.return_value = None
logger.report_scalar = lambda **k: hear("clearml", *k.values())
logger.report_surface = lambda **k: hear("clearml", k["title"], k["series"], k["matrix"].sum())
logger.report_text = lambda *a, **k: None
TensorflowBinding.update_current_task(task, patch_reporting=True, patch_model_io=False)

experiment = mock.Mock(disabled_monkey_patching=False)
experiment.get_callback = lambda *_, **__: keras.callbacks.Callback()
experiment._log_metric = lambda name, value, step, **_: hear("comet", name, value, step)
experiment._log_metrics = lambda found, step, **_: [hear("comet", *x, step) for x in found.items()]
experiment.log_histogram_3d = lambda data, name=None, step=None: hear("comet", name, data, step)
experiment.log_text = lambda text, step, **_: hear("comet", text, step)
comet_ml.monkey_patching.get_global_experiment = lambda: experiment


class NeptuneRun:
    def __init__(self, *path):
        self.path = path

    def __getitem__(self, name):
        return NeptuneRun(*self.path, name)

    def __setitem__(self, name, value):
        self[name].append(value)

    def append(self, value):
        hear("neptune", "/".join(self.path), value)


patch_tensorflow(NeptuneRun(), "tb")

if way == "install last":
    safesummary.install()
summary = safesummary if way == "drop-in" else tf.summary
summary_v1 = safesummary.v1 if way == "drop-in" else tf.compat.v1.summary

writers = [summary.create_file_writer(f"{logs}/{name}") for name in ("train", "test")]
for step in range(3):
    for number, writer in enumerate(writers):
        with writer.as_default():
            summary.scalar("reward", 0.1 * step + number, step=step)
with writers[0].as_default():
    summary.histogram("weights", [1.0, 2.0, 4.0], step=0)
    summary.text("note", "hello", step=0)
    tf.function(lambda x: summary.scalar("traced", x, step=1), autograph=False)(tf.constant(1.0))
    summary.scalar("bad loss", float("nan"), step=3)
    summary.histogram("bad weights", [1.0, float("nan"), 3.0], step=0)

with tf.Graph().as_default(), summary_v1.FileWriter(f"{logs}/graph") as file_writer:
    value = summary_v1.Summary.Value(tag="by hand", simple_value=2.0)
    file_writer.add_summary(summary_v1.Summary(value=[value]), 7)

if way != "drop-in":
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    board = keras.callbacks.TensorBoard(f"{logs}/fit", histogram_freq=1, write_graph=False)
    x = np.ones([4, 1])
    model.fit(x, 2 * x, validation_data=(x, x), epochs=2, verbose=0, callbacks=[board])

print(json.dumps(heard))
