"""What watch logs, and how `stop_after` counts that."""

import causes
import numpy as np
import pytest
import tensorflow as tf
from causes import CAUSES, Cause
from support import Log
from watching import ONES, root, stepper, tf2, watched, xla

import safesummary

pytestmark = watched


@tf2
def test_keras_callback_gets_the_norm_in_its_training_run(log):
    callback = tf.keras.callbacks.TensorBoard(log.path, write_graph=False)
    causes.in_fit(Cause(), callbacks=[callback], validation_data=causes.data(Cause()), epochs=2)
    assert Log(log.path + "/train").steps("watch/gradient_norm") == list(range(1, 9))


@tf2
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function, xla])
def test_histograms_of_the_gradients_come_every_so_many_updates(wrap, log):
    safesummary.configure(watch_histograms=2)
    step = stepper(tf.square, wrap)
    with safesummary.create_file_writer(log.path).as_default():
        for _ in range(5):
            step(ONES * np.float32([1, 2]))
    tables = log["watch/gradients/w"]
    assert list(tables) == [2, 4]
    assert (tables[4][0, 0], tables[4][-1, 1], tables[4][:, 2].sum()) == (6, 24, 2)


@tf2
def test_two_optimizers_get_their_own_tags(log):
    steps = [stepper(tf.square), stepper(tf.abs)]
    with safesummary.create_file_writer(log.path).as_default():
        for step in steps * 2:
            step(ONES)
    assert log["watch/gradient_norm"] == pytest.approx({1: 72**0.5, 2: 72**0.5})
    assert log["watch/optimizer_2/gradient_norm"] == pytest.approx({1: 18**0.5, 2: 18**0.5})


@tf2
@pytest.mark.parametrize("jit", [False, True])
def test_stop_after_ends_a_dead_fit_within_batches_and_its_callbacks_end(jit):
    safesummary.configure(stop_after=3)
    events = []
    callback = tf.keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: events.append("epoch"),
        on_train_end=lambda *_: events.append("end"),
    )
    with pytest.raises(safesummary.Diverged, match="'watch/gradient_norm' was not finite in 3"):
        causes.in_fit(CAUSES["input"], jit, epochs=50, callbacks=[callback])
    assert events == ["epoch", "epoch", "end"]


@tf2
def test_with_a_writer_stop_after_names_a_tag_that_is_in_the_log(log):
    safesummary.configure(stop_after=2)
    step, writer = stepper(root), safesummary.create_file_writer(log.path)
    with writer.as_default(), pytest.raises(safesummary.Diverged) as caught:
        for _ in range(9):
            step(-ONES)
    assert (caught.value.tag, caught.value.run) == ("watch/gradient_norm", log.path)


@tf2
def test_a_workers_finding_outlives_the_directory_that_keras_deletes(log):
    with safesummary.create_file_writer(log.path + "/workertemp_1/train").as_default():
        stepper(root)(0 * ONES)
    assert Log(log.path + "/train").steps("watch/finding") == [1]
