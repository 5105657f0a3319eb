"""`keep_last_finite`: a weight counts the steps, and turns NaN at step 4 of 20."""

import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, v1

import safesummary

STEPS = range(1, 21)


def weight_at(step):
    return np.float32([[step if step < 4 else NAN]])


def with_saver(directory, steps=STEPS, numbered=True):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weight = v1.Variable(weight_at(0), name="weight")
        v1.Variable(NAN, trainable=False).initializer.run()
        saver = v1.train.Saver([weight] if steps != STEPS else None, max_to_keep=3)
        existing = v1.train.get_checkpoint_state(str(directory))
        saver.recover_last_checkpoints(existing.all_model_checkpoint_paths if existing else [])
        graph.finalize()
        for step in steps:
            weight.load(weight_at(step), session)
            saver.save(session, str(directory / "model"), step if numbered else None)
    return lambda where: tf.train.load_variable(str(where), "weight")


def with_manager(directory, steps=STEPS):
    with tf.Graph().as_default() if IS_V1 else tf.init_scope(), v1.Session().as_default():
        weight = v1.Variable(weight_at(0), use_resource=True)
        checkpoint = tf.train.Checkpoint(weight=weight)
        manager = tf.train.CheckpointManager(checkpoint, str(directory), 3)
        for step in steps:
            weight.load(weight_at(step)) if IS_V1 else weight.assign(weight_at(step))
            manager.save(step)
    return lambda where: tf.train.load_variable(str(where), "weight/.ATTRIBUTES/VARIABLE_VALUE")


def with_keras(directory, steps=STEPS, name="model.weights.h5", package="keras"):
    keras = pytest.importorskip(package)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: model.set_weights([weight_at(steps[epoch])])
        ),
        keras.callbacks.ModelCheckpoint(str(directory / name), save_weights_only="weights" in name),
    ]
    model.fit(np.ones([1, 1]), np.ones(1), epochs=len(steps), callbacks=callbacks, verbose=0)

    def restore(where):
        model.load_weights(str(max(where.glob("model*"))))
        return model.get_weights()[0]

    return restore


WAYS = [
    pytest.param(with_saver, {}, id="Saver"),
    pytest.param(with_saver, {"numbered": False}, id="Saver, one path"),
    pytest.param(with_manager, {}, id="CheckpointManager"),
    pytest.param(with_keras, {}, id="Keras weights", marks=pytest.mark.tf2),
    pytest.param(with_keras, {"name": "model.keras"}, id="Keras model", marks=pytest.mark.tf2),
    pytest.param(with_keras, {"package": "tf_keras"}, id="tf_keras", marks=pytest.mark.tf2),
]


@pytest.mark.parametrize("train, options", WAYS)
def test_the_last_finite_checkpoint_survives_where_stock_loses_it(train, options, tmp_path, said):
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    stock.mkdir(), ours.mkdir()
    assert np.isnan(train(stock, **options)(stock))
    safesummary.install()
    restore = train(ours, **options)
    assert restore(ours / "last_finite") == 3 and np.isnan(restore(ours))
    assert set(os.listdir(ours)) == {*os.listdir(stock), "last_finite"}
    (line,) = said()
    assert f"kept the last finite checkpoint as {ours / 'last_finite'}" in line


@pytest.mark.parametrize("train, options", WAYS)
def test_so_does_one_from_before_a_restart(train, options, tmp_path):
    train(tmp_path, range(1, 4), **options)
    safesummary.install()
    assert train(tmp_path, range(4, 9), **options)(tmp_path / "last_finite") == 3
    assert train(tmp_path, range(9, 12), **options)(tmp_path / "last_finite") == 3


@pytest.mark.parametrize("steps, keep", [(range(1, 4), True), (STEPS, False)])
def test_nothing_is_kept_of_a_healthy_run_or_when_switched_off(steps, keep, tmp_path, said):
    safesummary.install(keep_last_finite=keep)
    with_saver(tmp_path, steps)
    assert not (tmp_path / "last_finite").exists() and said() == []


def test_a_failure_to_keep_it_only_warns(tmp_path, said):
    pathlib.Path(tmp_path / "last_finite").touch()
    safesummary.install()
    with_saver(tmp_path)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("model-20")
    (line,) = said()
    assert line.endswith("the save itself goes ahead.")
