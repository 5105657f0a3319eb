"""Reading event files back, running a call in each mode, and running other processes."""

import contextlib
import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT

import safesummary
from safesummary._tf import records

v1 = tf.compat.v1
IS_V1 = tf.__version__.startswith("1.")
NAN, INF = float("nan"), float("inf")
TF2_MODES = ("eager", "function", "unknown shape", "xla")

needs_estimator = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_estimator"), reason="Estimator left in 2.16"
)


def quick_if(case):
    """`make test` runs only those cases of the test for whose parameters `case` is true."""
    return pytest.mark.quick_if(case=case)


def decode(value):
    form = value.WhichOneof("value")
    return tf.make_ndarray(value.tensor) if form == "tensor" else getattr(value, form)


def parse(serialized):
    """A v1 summary as a dict from tag to value."""
    return {value.tag: decode(value) for value in v1.Summary.FromString(serialized).value}


class Log:
    """A log directory, read afresh each time. A torn record fails the test."""

    def __init__(self, path):
        self.path = str(path)

    def files(self):
        return sorted(map(str, pathlib.Path(self.path).rglob("*tfevents*")))

    def values(self):
        """All but the roll-up and watch's records, which depend on when the timer flushes."""
        timed = "!", "watch/record"
        return [pair for pair in self.everything() if not pair[1].tag.startswith(timed)]

    def everything(self):
        events = (v1.Event.FromString(r) for path in self.files() for r in records.read(path))
        return [(event.step, value) for event in events for value in event.summary.value]

    def tags(self):
        return {value.tag for _, value in self.values()}

    def steps(self, tag):
        return [step for step, value in self.everything() if value.tag == tag]

    def __getitem__(self, tag):
        return {step: decode(value) for step, value in self.everything() if value.tag == tag}

    def fractions(self, tag):
        return {step: float(x) for step, x in self[f"nonfinite/{tag}/fraction"].items()}

    def counts(self, tag, step):
        kinds = ("nan", "posinf", "neginf")
        return [int(self[f"nonfinite/{tag}/{kind}"].get(step, 0)) for kind in kinds]

    def own_bytes(self):
        """Every summary but the `nonfinite/` ones, in an order that does not depend on timing."""
        own = ((s, v) for s, v in self.values() if not v.tag.startswith("nonfinite/"))
        return sorted((step, value.SerializeToString()) for step, value in own)


@contextlib.contextmanager
def temporary_log():
    with tempfile.TemporaryDirectory() as directory:
        yield Log(directory)


def in_mode(mode, body, *tensors):
    """`body` as a function that runs in one of `TF2_MODES`, for tensors like these."""
    if mode == "eager":
        return body
    if mode == "unknown shape":
        return tf.function(body, [tf.TensorSpec(None, x.dtype) for x in tensors], autograph=False)
    return tf.function(body, jit_compile=mode == "xla", autograph=False)


def record(log, mode, body, *arrays, summary=safesummary):
    """Runs `body(*tensors)` once under a writer on `log`."""
    tensors = [tf.convert_to_tensor(array) for array in arrays]
    with summary.create_file_writer(log.path).as_default():
        return in_mode(mode, body, *tensors)(*tensors)


def run_v1(build, *arrays, known_shapes=True, device=None):
    """The result of `build(*inputs)` in a new graph and Session.

    With a `device`, the inputs are pinned to it, and soft placement is off as in TensorFlow 1.
    """
    arrays = [np.asarray(array) for array in arrays]
    with tf.Graph().as_default(), v1.Session(config=device and v1.ConfigProto()) as session:
        with tf.device(device or ""):
            inputs = [v1.placeholder(a.dtype, a.shape if known_shapes else None) for a in arrays]
        return session.run(build(*inputs), dict(zip(inputs, arrays)))


def kinds_in(array):
    wide = np.asarray(array).astype(np.float64)
    return [int(np.isnan(wide).sum()), int((wide == INF).sum()), int((wide == -INF).sum())]


def finite_part(array):
    return array[np.isfinite(array.astype(np.float64))]


def python(*args, cwd=None, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )


def command(*args, **kwargs):
    return python("-m", "safesummary", *args, **kwargs)


def script(directory, source, name="train.py"):
    path = directory / name
    path.write_text(textwrap.dedent(source))
    return path


def succeeded(process):
    assert process.returncode == 0, process.stderr[-4000:]
    return process
