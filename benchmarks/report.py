"""Time and peak memory of `safesummary report` on a large log that ends in NaN."""

import contextlib
import io
import itertools
import os

import numpy as np
import tensorflow as tf

from safesummary import _report

from . import resources, timing

v1 = tf.compat.v1


def _events():
    """One step's worth: 50 histograms, each with its fraction."""
    table = tf.make_tensor_proto(np.random.default_rng(0).random((30, 3)))
    for index in range(50):
        for tag, plugin, tensor in (
            (f"w{index}", "histograms", table),
            (f"nonfinite/w{index}/fraction", "scalars", tf.make_tensor_proto(0.0)),
        ):
            event = v1.Event()
            event.summary.value.add(
                tag=tag, tensor=tensor
            ).metadata.plugin_data.plugin_name = plugin
            yield event


def measure(logdir, quick, megabytes):
    path = os.path.join(logdir, "events.out.tfevents.0")
    events = list(_events())
    with tf.io.TFRecordWriter(path) as writer:
        for step in itertools.count():
            for event in events:
                event.step = step
                event.wall_time = step / 10
                writer.write(event.SerializeToString())
            if os.path.getsize(path) >= megabytes * 1e6:
                break
        last = v1.Summary(value=[v1.Summary.Value(tag="loss", simple_value=np.nan)])
        writer.write(v1.Event(step=step, wall_time=step / 10, summary=last).SerializeToString())

    row = {"case": f"{megabytes:,} MB", "contender": "safesummary"}

    def read():
        with contextlib.redirect_stdout(io.StringIO()):
            row["ms"] = 1e3 * timing.seconds(lambda: _report.run(logdir))

    yield {"extra_mb": resources.extra_mb(read), **row}
