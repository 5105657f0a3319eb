"""What Keras' callbacks see, and what is left on the disk, when `fit` skips or stops."""

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, quick_if
from watching import fit, keras, table

import safesummary

pytestmark = [pytest.mark.tf2, pytest.mark.filterwarnings("ignore::UserWarning")]


def model(**compiled):
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    made.compile("sgd", "mse", metrics=["mae"], **{"jit_compile": False, **compiled})
    return made


def with_bad_batches(*indices):
    x = table()
    x[[4 * index for index in indices]] = NAN
    return x


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses = {}
        self.has_ended = False

    def on_train_batch_end(self, batch, logs=None):
        self.losses[batch] = float(logs["loss"])

    def on_train_end(self, logs=None):
        self.has_ended = True


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_skipped_batch_shows_the_logs_of_the_last_sound_one(run_eagerly):
    stock, skipping = Recorder(), Recorder()
    fit(model(), np.concatenate([table()[4:8], table()[12:]]), callbacks=[stock])
    safesummary.install(bad_update="skip")
    fit(model(run_eagerly=run_eagerly), with_bad_batches(0, 2), callbacks=[skipping])
    first, second = stock.losses.values()
    assert skipping.losses == pytest.approx({1: first, 2: first, 3: second})


@quick_if(lambda compiled: not compiled)
@pytest.mark.parametrize("compiled", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}])
def test_an_epoch_with_no_sound_batch_has_a_loss_of_nan(compiled):
    safesummary.install(bad_update="skip")
    held_out = table(), np.ones([16, 1])
    history = fit(model(**compiled), NAN * table(), validation_data=held_out, epochs=2).history
    assert np.isnan([history["loss"], history["mae"]]).all()
    assert np.isfinite(history["val_loss"]).all()


def test_train_on_batch_returns_the_loss_of_its_bad_batch():
    safesummary.install(bad_update="skip")
    assert np.isnan(model().train_on_batch(NAN * table(), np.ones([16, 1]))).all()


def test_a_healthy_survivor_is_not_stopped_and_keeps_no_checkpoint(tmp_path):
    safesummary.install(bad_update="skip", stop_after=2)
    callbacks = [
        keras.callbacks.TensorBoard(tmp_path, update_freq=1, write_graph=False),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "m.weights.h5"), save_weights_only=True),
    ]
    survivor = model()
    fit(survivor, with_bad_batches(1), epochs=2, callbacks=callbacks)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=survivor), tmp_path / "own", 2)
    with tf.summary.create_file_writer(tmp_path / "own").as_default():
        for step, loss in enumerate([1.0, NAN]):
            tf.summary.scalar("loss", loss, step)
            manager.save()
    assert safesummary.status().skipped_updates == 2 and not list(tmp_path.rglob("last_finite*"))


@quick_if(lambda bad, options: bad == 3 and "bad_update" in options)
@pytest.mark.parametrize("bad", [1, 3])
@pytest.mark.parametrize("options", [{"bad_update": "stop"}, {"watch": True, "stop_after": 1}])
def test_a_stopped_job_resumes_from_its_backup(bad, options, tmp_path):
    safesummary.install(**options)
    batches = np.concatenate([table(), table(), with_bad_batches(bad)]).reshape([-1, 4, 3])

    def job(x, *more):
        data = tf.data.Dataset.from_tensor_slices((x, np.ones([12, 4, 1], "f")))
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), *more]
        return model().fit(data, epochs=3, steps_per_epoch=4, callbacks=callbacks, verbose=0)

    recorder = Recorder()
    with pytest.raises(safesummary.Diverged):
        job(batches, recorder)
    assert recorder.has_ended
    history = job(np.nan_to_num(batches))
    assert history.epoch == [2] and np.isfinite(history.history["loss"]).all()
