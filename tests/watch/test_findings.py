"""What a finding says, word for word, and where it goes."""
# ruff: noqa: E501

import dataclasses
import inspect
import pickle
import re
import threading

import causes
import numpy as np
import pytest
import tensorflow as tf
from causes import CAUSES
from support import NAN
from watching import (
    ONES,
    WRAPS,
    every_way,
    finding,
    fit_layers,
    holds,
    root,
    says,
    stepper,
    text,
    tf2,
    two_replicas,
    watched,
    xla,
)

import safesummary
from safesummary import _cli
from safesummary._cli import demo

pytestmark = watched


MASK = np.float32([0, -np.inf])


@tf2
def test_a_finding_reaches_the_terminal_the_status_the_log_and_the_report(log, capfd):
    with safesummary.create_file_writer(log.path).as_default():
        causes.in_fit(CAUSES["sqrt"])
    says("""
        update 3 (epoch 1, batch 3) is the first that is not finite.
          Born in the backward pass of Sqrt, in layer 'planted':
            causes.py:N  return tf.sqrt(tf.square(h * gate))
          Its input was from 0 to 0.983, and the gradient of sqrt at 0 is infinite.
          The result is bad only in row 1 of 4.
          The batch, the weights and the loss were finite.
    """)
    status = safesummary.status()
    dropped = status.dropped
    (finding,) = status.findings
    assert (
        dataclasses.astuple(finding)[:6] == (3, 1, 3, "backward", "Sqrt", "planted") and not dropped
    )
    assert pickle.loads(pickle.dumps(finding)) == finding
    assert f"safesummary: {finding.text}\n" in capfd.readouterr().err
    block = "\n".join("    " + line for line in finding.text.split("\n"))
    assert log["watch/finding"] == {3: block.encode()}
    assert log.fractions("watch/gradient_norm") == {1: 0, 2: 0, 3: 1, 4: 1}
    assert _cli.main(["report", log.path]) == 1
    assert "Born in the backward pass of Sqrt" in capfd.readouterr().out


@tf2
def test_too_high_a_learning_rate_reads_as_growth():
    causes.loop(CAUSES["rate"])
    says("""
        update 4 is the first that is not finite.
          Born in Square:
            causes.py:N  return tf.reduce_mean(tf.square(y - predicted))
          Its input was from N to N, and the result overflows float32, which ends at 3.4028e+38.
          The batch and the weights were finite.
          The weights had blown up: their norm went from 1.41 to N in updates 1 to 3, at a learning rate of N.
          That happens when the learning rate is too high for the model and its data.
          The gradient norm went from 0.321 to N.
    """)


@tf2
def test_a_bad_batch_is_named_by_its_key_and_rows():
    inputs = {name: tf.keras.Input([1], name=name) for name in ("age", "size")}
    joined = tf.keras.layers.Concatenate()(list(inputs.values()))
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    size = np.array([[NAN] * 7 + [np.inf, 1]], np.float32).T
    model.fit({"age": np.ones([9, 1]), "size": size}, np.ones(9), shuffle=False, verbose=0)
    says("""
        update 1 (epoch 1, batch 1) is the first that is not finite.
          The batch was already bad: x['size'] has NaN and +Inf in rows 0, 1, 2, 3, 4 and 3 more.
          Rows count within this batch, so shuffled data has them elsewhere.
          The x['size'] given to fit has NaN or Inf at indices 0, 1, 2, 3, 4, 5, 6 and 7.
    """)


@tf2
def test_a_weight_that_was_already_bad_is_named():
    step = stepper(tf.square)
    step.weight.assign([1, NAN])
    step(ONES)
    says("""
        update 1 is the first that is not finite.
          The variable 'w' already held NaN at [1] when the step began.
          Watch saw no update before this one: it was initialized, loaded or assigned so.
    """)


@tf2
def test_a_mask_that_turns_to_nan_shows_both_places():
    def entropy(h):
        logs = tf.nn.log_softmax(h + MASK)
        return logs * [1, 0]

    stepper(entropy)(ONES)
    says("""
        update 1 is the first that is not finite.
          A constant of shape (2,) already held -Inf. It is used in scope 'add':
            test_findings.py:N  logs = tf.nn.log_softmax(h + MASK)
          That -Inf became NaN in Mul:
            test_findings.py:N  return logs * [1, 0]
          There, 0 times Inf is NaN.
          Only the loss is bad: the gradients and the weights are still finite.
    """)


@tf2
@pytest.mark.parametrize(
    ("loss_of", "culprit"),
    [
        (lambda h: tf.exp(100 * h + MASK), "Exp"),
        (lambda h: tf.nn.softmax(tf.math.log([1.0, 0]) + tf.sqrt(-h)), "Sqrt"),
        (lambda h: tf.where(h > 1, tf.math.log(h - 1), h), "Log"),
    ],
)
def test_an_infinity_that_does_no_harm_is_not_blamed(loss_of, culprit):
    stepper(loss_of)(ONES)
    assert safesummary.status().findings[0].culprit == culprit


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_gradients_whose_squares_overflow_are_still_finite(wrap, log, said):
    with safesummary.create_file_writer(log.path).as_default():
        stepper(lambda h: 1e30 * h, wrap)(ONES)
    assert log["watch/gradient_norm"] == {1: pytest.approx(3e30 * 2**0.5)} and not said()


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_the_replay_has_the_steps_own_dropout(jit):
    dropout = tf.keras.layers.Dropout(0.5, seed=1)
    seen = tf.Variable(0.0)

    def loss_of(h):
        total = tf.reduce_sum(dropout(h, training=True))
        seen.assign(total)
        return tf.sqrt(-total)

    stepper(loss_of, xla if jit else tf.function)(np.random.rand(50, 2).astype("f"))
    assert f"was {-seen.numpy():.3g}, and" in text() and "a negative number is NaN" in text()


@tf2
def test_an_update_on_another_thread_is_not_dated_by_a_running_fit():
    other = threading.Thread(target=lambda: stepper(root, WRAPS["eager"])(ONES * 0))
    beside = tf.keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: (other.start(), other.join())
    )
    fit_layers([tf.keras.layers.Dense(1)], ONES, callbacks=[beside])
    assert (finding().culprit, finding().epoch) == ("Sqrt", None)


@tf2
@pytest.mark.parametrize("way", ["function", "xla", "eager"])
def test_epoch_and_batch_hold_with_several_steps_a_call_and_a_short_last_batch(way):
    if way == "eager" and not hasattr(tf.keras, "ops"):
        pytest.skip("Keras 2 runs one eager step a call")
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    model.compile(
        "sgd", "mse", jit_compile=way == "xla", run_eagerly=way == "eager", steps_per_execution=2
    )
    x = np.ones([7, 2], np.float32)
    x[6, 0] = NAN
    model.fit(x, np.ones(7), batch_size=2, initial_epoch=4, epochs=5, shuffle=False, verbose=0)
    first_lines = re.sub(r"\n  Watch sees only.*", "", text())  # which an eager step adds
    assert first_lines == inspect.cleandoc("""
        update 4 (epoch 5, batch 4) is the first that is not finite.
          The batch was already bad: x has NaN in row 0, in column 0.
          The batch has only 1 row.
          The x given to fit has NaN or Inf at index 6.
    """)


@tf2
def test_a_bad_row_on_another_replica_names_the_replica():
    with two_replicas().scope():
        model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    x = np.ones([8, 2], np.float32)
    x[3, 0] = NAN
    model.fit(x, np.ones(8), batch_size=4, shuffle=False, verbose=0)
    says("""
        update 1 (epoch 1, batch 1, replica 1) is the first that is not finite.
          The batch was already bad: x has NaN in row 1, in column 0.
          Rows count within this batch, so shuffled data has them elsewhere.
          The x given to fit has NaN or Inf at index 3.
    """)


@tf2
def test_the_demo_names_a_culprit_and_survives_it():
    safesummary.configure(bad_update="skip")
    assert demo._train_on_pairs().startswith("The model lost 1 of its 16 updates")
    assert "Sqrt, in layer 'distance':\n    demo.py:N  return tf.sqrt(" in text()


@tf2
@every_way
def test_after_a_reset_the_same_step_is_explained_again(wrap):
    step = stepper(root, wrap)
    step(0 * ONES)
    step.weight.assign([1, 1])
    safesummary.reset()
    step(-ONES)
    holds("the sqrt of a negative number is NaN")


@tf2
def test_the_digest_points_to_no_log_where_there_is_none(said):
    stepper(root)(0 * ONES)
    safesummary._core.ledger.say_digest()
    assert (
        said()[-1] == "safesummary: this run was first not finite at update 1, as explained above."
    )
