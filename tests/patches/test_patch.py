"""How a call reaches a replacement, whatever its arguments are called."""

import types

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, v1
from tensorflow.python.ops import gen_logging_ops

import safesummary
from safesummary._patches import patch

WRAPPERS = {
    "open": lambda stock, self, callback, **kwargs: stock(**kwargs),
    "closed": lambda stock, self, callback: stock(),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_keywords_reach_stock_whatever_they_are_called(kind):
    keywords = dict.fromkeys(["stock", "self", "callback", "wrapper", "func", "later"], 1)
    assert patch.accepts(WRAPPERS[kind], 2, tuple(keywords), True)
    assert patch.call_wrapper(WRAPPERS[kind], dict, [None, None], keywords) == keywords


@pytest.mark.tf2
def test_a_watched_layer_may_take_any_keyword():
    class Sum(tf.keras.layers.Layer):
        def call(self, x, layer=0.0, stock=0.0):
            return x + layer + stock

    safesummary.install(watch=True)
    assert Sum()(tf.ones([]), layer=2.0, stock=4.0) == 7


@pytest.mark.tf2
def test_keras_callbacks_stay_protected_when_keras_adds_a_keyword(monkeypatch, tmp_path, log):
    callbacks, seen = tf.keras.callbacks, []

    def extend(owner, name):
        stock = getattr(owner, name)

        def method(*args, callback=None, later=None, **kwargs):
            seen.append((callback, later))
            return stock(*args, **kwargs)

        method.__name__ = name
        monkeypatch.setattr(owner, name, method)

    extend(callbacks.TensorBoard, "_log_weights"), extend(callbacks.ModelCheckpoint, "_save_model")
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1, use_bias=False)])
    with safesummary.install():
        board = callbacks.TensorBoard(log.path, write_graph=False)
        path = str(tmp_path / "m.weights.h5")
        saving = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1)
        board.set_model(model), saving.set_model(model)
        board._log_weights(0, callback=1, later=2)
        for weight in (1, NAN):
            model.set_weights([np.float32([[weight]])])
            saving._save_model(epoch=0, batch=None, logs={}, callback=1, later=2)
        board.on_train_end()
    assert seen == [(1, 2)] * 3 and len(log.own_bytes()) == 1
    assert (tmp_path / "last_finite" / "m.weights.h5").exists()


def test_a_call_that_only_stock_understands_runs_stock_and_says_so(monkeypatch, said):
    def later(tag, values, name=None, weights=None):
        return weights

    later = types.FunctionType(
        later.__code__, vars(gen_logging_ops), "histogram_summary", later.__defaults__
    )
    monkeypatch.setattr(gen_logging_ops, "histogram_summary", later)
    with safesummary.install():
        with pytest.raises(TypeError, match="wieghts"):
            gen_logging_ops.histogram_summary("h", 1.0, wieghts=3)
        assert said() == []
        assert [gen_logging_ops.histogram_summary("h", 1.0, weights=3) for _ in "12"] == [3, 3]
    assert said() == [
        "safesummary: left a call of tensorflow.python.ops.gen_logging_ops.histogram_summary "
        "unprotected: it has arguments that this release of safesummary does not know."
    ]


def test_watch_can_be_switched_on_after_install():
    safesummary.install()
    safesummary.configure(watch=True)
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(0.0)
        train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.sqrt(weight))
        session.run(weight.initializer)
        session.run(train)
    assert len(safesummary.status().findings) == 1
