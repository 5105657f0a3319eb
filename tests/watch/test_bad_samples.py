"""Finding the bad samples, and hearing of a finding while the program runs."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN, v1
from watching import ONES, every_way, finding, fit_layers, keras, stepper, table, tf2, two_replicas

import safesummary
from safesummary._watch.output import saving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def corrupt(rows):
    x = table(64)
    x[rows, 1] = NAN
    x[rows[-1], 1] = INF
    return x


@tf2
@pytest.mark.parametrize(
    "form", [np.asarray, tf.constant, np.float64], ids=["array", "tensor", "64"]
)
def test_the_indices_in_the_array_given_to_fit_are_named(form):
    safesummary.install(bad_update="skip")
    fit_layers([keras.layers.Dense(1)], form(corrupt(range(5, 64, 5))), shuffle=True)
    listed = "5, 10, 15, 20, 25, 30, 35, 40, 45, 50 and 2 more"
    assert f"The x given to fit has NaN or Inf at indices {listed}." in finding().text


@tf2
def test_each_bad_sample_is_saved_once(tmp_path):
    safesummary.install(bad_update="skip", save_findings=tmp_path)
    x = corrupt([2, 21, 22, 40, 63])
    fit_layers([keras.layers.Dense(1)], x, epochs=3)
    saved = [np.load(path)["x"] for path in tmp_path.glob("*/batch.npz")]
    assert sorted(map(len, saved)) == [1, 1, 2, 4]  # the finding has its whole batch
    bad = np.concatenate([rows[~np.isfinite(rows).all(1)] for rows in saved])
    assert sorted(bad[:, 0]) == sorted(x[[2, 21, 22, 40, 63], 0])


@tf2
def test_saving_ends_at_its_limit_and_says_so(tmp_path, monkeypatch, said):
    monkeypatch.setattr(saving, "MOST_BYTES", 20)
    safesummary.install(bad_update="skip", save_findings=tmp_path)
    step = stepper(tf.square)
    for value in range(6):
        step(np.float32([[NAN, value], [1, 1], [1, 1]]))
        safesummary.status()
    assert len(list(tmp_path.iterdir())) == 3
    assert sum("has reached its limit" in line for line in said()) == 1


@tf2
def test_the_values_of_string_inputs_are_not_printed(capfd):
    safesummary.install(watch=True)
    inner = stepper(tf.square, lambda step: step)
    step = tf.function(lambda name, age: inner(tf.strings.to_number(age)))
    step(tf.constant(["Private Name"]), tf.constant(["nan"]))
    assert finding().inputs[0][0] == b"Private Name"
    assert "Private" not in capfd.readouterr().err + repr(safesummary.status())


@tf2
@every_way
def test_on_finding_is_called_on_the_programs_thread_before_its_next_update(wrap):
    optimizer = keras.optimizers.SGD(1.0)
    heard = []

    def lower_the_rate(found):
        heard.append((found.update, found.kind, threading.current_thread()))
        optimizer.learning_rate = 0.5 * float(optimizer.learning_rate.numpy())

    safesummary.install(skip_spikes=True, on_finding=lower_the_rate)
    step = stepper(lambda h: h, wrap, optimizer)
    for value in [*[1] * 10, NAN, 1, 1e6, 1]:
        step(tf.constant(value * ONES))
    here = threading.current_thread()
    assert heard == [(11, "not finite", here), (13, "spike", here)]
    assert step.weight[0] == 1 - 3 * (10 + 0.5 + 0.25)


def refuse(found):
    assert threading.current_thread() is threading.main_thread()
    raise KeyError(found.update)


@tf2
@pytest.mark.parametrize("way", ["traced", "eager", "two replicas"])
def test_what_on_finding_raises_is_the_programs_own_error(way):
    safesummary.install(on_finding=refuse)
    strategy = two_replicas() if way == "two replicas" else tf.distribute.get_strategy()
    with pytest.raises(KeyError, match="16"), strategy.scope():
        fit_layers([keras.layers.Dense(1)], corrupt([63]), eager=way != "traced")


def test_on_finding_is_called_by_a_sessions_run():
    safesummary.install(on_finding=refuse)
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("w", initializer=0.0)
        train = v1.train.GradientDescentOptimizer(1.0).minimize(tf.sqrt(weight))
        session.run(weight.initializer)
        with pytest.raises(KeyError, match="1"):
            session.run(train)


def test_on_finding_is_no_flag():
    with pytest.raises(ValueError, match="unknown option SAFESUMMARY_ON_FINDING"):
        safesummary._core.options.parse("on_finding", "print", "SAFESUMMARY_ON_FINDING")
