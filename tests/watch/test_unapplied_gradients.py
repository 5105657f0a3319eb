"""Under skip, an eager step ends even if some of its gradients never come to an optimizer."""

import pytest
import tensorflow as tf
from support import NAN
from watching import keras, tf2

import safesummary

pytestmark = [tf2, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def skipping(fresh_state):
    safesummary.install(bad_update="skip")


class Model(tf.Module):
    """Its `total` stands for a layer's statistics. No optimizer trains its `probe`."""

    def __init__(self):
        self.weight = tf.Variable(1.0)
        self.probe = tf.Variable(1.0)
        self.total = tf.Variable(0.0, trainable=False)

    def tape_and_loss(self, x, label):
        with tf.GradientTape(persistent=True) as tape:
            self.total.assign_add(x)
            return tape, x * self.weight * self.probe * label

    def throw_bad_gradients_away(self):
        tape, loss = self.tape_and_loss(64.0, NAN)
        tape.gradient(loss, self.weight)

    def train(self, *batches, probes=False):
        optimizer = keras.optimizers.SGD(0.25)
        for x, label in batches:
            tape, loss = self.tape_and_loss(x, label)
            if probes:
                tape.gradient(loss, self.probe)
            optimizer.apply_gradients([(tape.gradient(loss, self.weight), self.weight)])

    def values(self):
        return self.weight.numpy(), self.total.numpy()


BATCHES = [(1.0, 1.0), (8.0, NAN), (2.0, 1.0), (16.0, NAN), (4.0, 1.0)]


def test_a_model_that_was_given_up_does_not_hold_up_the_next_one():
    given_up = Model()
    given_up.throw_bad_gradients_away()
    model = Model()
    model.train(*BATCHES)
    assert model.values() == (-0.75, 7)
    assert safesummary.status().skipped_updates == 2


def test_gradients_that_are_only_looked_at_hold_up_no_step():
    model = Model()
    model.train(*BATCHES, probes=True)
    assert model.values() == (-0.75, 7)
    assert safesummary.status().skipped_updates == 2


@pytest.mark.parametrize("next_label", [1.0, NAN])
@pytest.mark.parametrize("way", ["assign", "checkpoint"])
def test_what_the_program_restores_after_bad_gradients_stays(way, next_label, tmp_path):
    model = Model()
    checkpoint = tf.train.Checkpoint(model=model)
    path = checkpoint.save(str(tmp_path / "start"))
    model.train((2.0, 1.0))
    model.throw_bad_gradients_away()
    if way == "assign":
        model.weight.assign(1.0)
        model.total.assign(0.0)
    else:
        checkpoint.restore(path)
    model.train((1.0, next_label))
    assert model.values() == ((0.75, 1) if next_label == 1 else (1, 0))
