"""Where watch cannot see, or itself fails, it says so."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from support import NAN
from watching import ONES, root, says, stepper, text, tf2, watched, xla

import safesummary
from safesummary._live import sending
from safesummary._patches import watch_routes
from safesummary._watch.replay import graph
from safesummary._watch.step import evidence

pytestmark = watched


@tf2
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.slow
def test_it_sees_through_a_recurrent_layer_to_the_batch(jit):
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([3, 2]), layers.SimpleRNN(2), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit)
    x = np.ones([4, 3, 2], np.float32)
    x[2, 1, 0] = NAN
    model.fit(x, np.ones(4), shuffle=False, verbose=0)
    assert "x has NaN in row 2, in position 1, in feature 0." in text()


@tf2
def test_gradients_from_another_function_are_not_guessed_at():
    weight, optimizer = tf.Variable([1.0], name="w"), tf.keras.optimizers.SGD()
    tf.function(lambda g: (optimizer.apply_gradients([(g, weight)]), g)[1])(tf.constant([NAN]))
    says("""
        update 1 is the first that is not finite.
          1 of 1 gradients are not finite; the last is that of 'w'.
          They came from g, which already held NaN.
          Watch did not see where that was computed.
    """)


@tf2
def test_a_batch_of_unknown_size_that_does_not_fit_is_said_to_be_so(monkeypatch):
    monkeypatch.setattr(evidence, "MOST_ASSUMED", 4)
    stepper(root, lambda step: xla(step, input_signature=[tf.TensorSpec([None, 2])]))(0 * ONES)
    assert text().endswith(
        "The step could not be run again: its batch was too large to set aside under XLA."
    )


@tf2
@pytest.mark.swallows
def test_a_failure_of_the_diagnosis_only_warns(monkeypatch, said):
    safesummary.configure(strict=True)
    monkeypatch.setattr(graph.Replay, "run_plan", lambda *_: 1 / 0)
    stepper(root)(0 * ONES)
    assert said()[0].endswith("ZeroDivisionError: division by zero; could not name the op.")
    assert text().endswith("1 of 1 gradients are not finite; the last is that of 'w'.")


@tf2
@pytest.mark.swallows
def test_a_step_whose_reading_cannot_be_sent_still_trains(monkeypatch, said):
    monkeypatch.setattr(sending, "send", lambda *_: 1 / 0)
    step = stepper(tf.square, optimizer=tf.keras.optimizers.SGD(0.1))
    step(ONES), gc.collect(), step(ONES)
    assert step.weight.numpy() == pytest.approx([0.16, 0.16])
    assert said()[0].endswith("division by zero; left this update out of the log.")


def test_another_keras_backend_is_left_alone_and_said_to_be(monkeypatch, said):
    backend = pytest.importorskip("keras.src.backend")
    monkeypatch.setattr(backend, "backend", lambda: "jax")
    watch_routes._on_tensorflow_backend(None, "fit", None)()
    assert said() == [
        "safesummary: watch cannot see the updates of Keras' jax backend. "
        "There, JAX_DEBUG_NANS=1 finds a NaN."
    ]
