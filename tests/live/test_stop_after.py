"""`stop_after`, in each mode."""

import runpy

import numpy as np
import pytest
import tensorflow as tf
from pages import ROOT
from support import NAN, TF2_MODES, in_mode, v1

import safesummary
import safesummary.v1


def log_step(step, summary=safesummary):
    """The tag "early" is not finite from step 5 on, and "late" from step 6."""
    summary.histogram("late", [1.0, tf.where(step >= 6, NAN, 1.0)], step)
    summary.scalar("early", tf.where(step >= 5, NAN, 1.0), step)


@pytest.mark.tf2
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", TF2_MODES)
def test_it_flushes_then_raises_naming_the_first_tag_and_step(mode, strict, log):
    safesummary.configure(stop_after=3, strict=strict)
    steps = [tf.constant(step, tf.int64) for step in range(50)]
    body = in_mode(mode, lambda step: log_step(step), steps[0])
    safesummary.create_file_writer(log.path, 10**6).set_as_default()
    with pytest.raises(safesummary.Diverged, match=r"3 records in a row.*'early' at step 5"):
        for step in steps:
            body(step)
    assert log.steps("nonfinite/early/nan") == [5, 6, 7]


@pytest.mark.tf2
@pytest.mark.lenient
def test_it_stops_a_loop_inside_one_function(log):
    safesummary.configure(stop_after=3)
    done = tf.Variable(0)

    @tf.function
    def train():
        for step in tf.range(1000, dtype=tf.int64):
            log_step(step)
            done.assign_add(1)

    safesummary.create_file_writer(log.path, 10**6).set_as_default()
    with pytest.raises(tf.errors.OpError, match=r"Diverged: .*'while/early' at step 5"):
        train()
    assert log.steps("nonfinite/while/early/nan")[:3] == [5, 6, 7] and done < 1000


@pytest.mark.parametrize("with_writer", [True, False])
def test_it_stops_a_session(with_writer, log):
    safesummary.configure(stop_after=3)
    with tf.Graph().as_default(), v1.Session() as session:
        loss, writer = v1.placeholder(tf.float32, []), safesummary.v1.FileWriter(log.path)
        summary = safesummary.v1.scalar("loss", loss)
        error = safesummary.Diverged if with_writer else tf.errors.InvalidArgumentError
        with pytest.raises(error, match=r"loss.* was not finite in 3 records in a row"):
            for step, value in enumerate([1, NAN, NAN, 1, NAN, NAN, 1] + [NAN] * 9):
                serialized = session.run(summary, {loss: value})
                if with_writer:
                    writer.add_summary(serialized, step)
    assert step == (9 if with_writer else 10)
    assert not with_writer or log.steps("nonfinite/loss/nan")[-3:] == [7, 8, 9]


@pytest.mark.tf2
@pytest.mark.lenient
def test_it_stops_keras_fit(log):
    safesummary.install(stop_after=3)
    with pytest.raises(safesummary.Diverged):
        runpy.run_path(str(ROOT / "examples" / "keras_fit.py"))["train"](log.path)
    assert len(log.steps("nonfinite/epoch_loss/nan")) == 3


@pytest.mark.tf2
@pytest.mark.parametrize("mode", TF2_MODES)
def test_a_finite_record_starts_the_count_again(mode, log):
    safesummary.configure(stop_after=3)
    body = in_mode(mode, lambda x: safesummary.scalar("s", x, 0), tf.constant(1.0))
    with safesummary.create_file_writer(log.path).as_default():
        for value in np.float32([NAN, NAN, 1] * 5):
            body(tf.constant(value))
    assert safesummary.status().nonfinite["s"].records == 10
