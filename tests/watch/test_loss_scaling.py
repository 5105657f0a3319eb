"""Overflow under loss scaling, which is an alarm only if the scale cannot mend it."""

import causes
import pytest
import tensorflow as tf
from causes import CAUSES, Cause
from watching import says, text, tf2, watched

import safesummary

pytestmark = watched


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_overflow_that_loss_scaling_recovers_from_leaves_a_clean_log(jit, log, said):
    safesummary.configure(stop_after=1)
    with safesummary.create_file_writer(log.path).as_default():
        causes.in_fit(CAUSES["scaling"], jit, epochs=2)
    skipped = int(log["watch/skipped_updates"][8])
    assert 0 < skipped < 8 and log["watch/loss_scale"][8] == 2.0 ** (20 - skipped)
    norms = log["watch/gradient_norm"]
    assert len(norms) == 8 - skipped and max(norms.values()) < 1
    assert not any(log.fractions("watch/gradient_norm").values()) and not said()


@tf2
def test_a_scale_that_keeps_falling_is_an_alarm():
    always = Cause(lambda h, gate: tf.sqrt(tf.square(h * tf.floor(gate / 2))), scale=4.0)
    causes.in_fit(always, epochs=3)
    end = "0.00195" if hasattr(tf.keras, "ops") else "1"  # Keras 2 goes no lower
    assert text().split("\n")[:2] == [
        "loss scaling is not recovering: by update 12 (epoch 3, batch 4) it has skipped "
        f"12 updates, and its scale has fallen from 4 to {end}.",
        "  Born in the backward pass of Sqrt, in layer 'planted':",
    ]


@tf2
def test_under_loss_scaling_a_nan_loss_is_an_alarm_at_once():
    causes.in_fit(Cause(spoil="y", scale=4.0))
    says("""
        update 3 (epoch 1, batch 3) has a loss that is not finite, which no loss scale can mend.
          The batch was already bad: y has NaN in row 1, in column 1.
          Rows count within this batch, so shuffled data has them elsewhere.
          The y given to fit has NaN or Inf at index 9.
    """)
