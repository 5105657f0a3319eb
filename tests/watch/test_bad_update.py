"""`bad_update` skips or stops at an update that is not finite."""

import concurrent.futures
import json
import socket

import numpy as np
import pytest
import skipping
import tensorflow as tf
from pages import ROOT
from skipping import (
    ALL,
    BATCHES,
    GOOD,
    MORE_WAYS,
    WAYS,
    adam,
    assert_same,
    each_of,
    network,
    stopping,
)
from support import needs_estimator, python, quick_if, succeeded, v1
from watching import (
    IS_KERAS_3,
    ONES,
    WRAPS,
    adam_without_epsilon,
    every_way,
    keras,
    root,
    stepper,
    tf2,
    two_replicas,
)

import safesummary
from safesummary._core import ledger, options
from safesummary._watch.decide import monitor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@quick_if(lambda train: train in WAYS.values())
@each_of({**WAYS, **MORE_WAYS})
def test_a_skipped_batch_leaves_the_run_of_stock_without_that_batch(train):
    expected, _ = train(GOOD)
    safesummary.install(bad_update="skip")
    found, error = train(ALL)
    assert_same(found, expected, to_the_bit=train is not WAYS["fit with XLA"])
    status = safesummary.status()
    (finding,) = status.findings
    assert (error, status.skipped_updates, status.nonfinite) == (None, 1, {})
    assert (finding.update, finding.origin) == (3, "batch")
    assert finding.text.endswith("The update was skipped, and training goes on.")


@quick_if(lambda train: train in (WAYS["fit"], WAYS["eager"], WAYS["session"]))
@each_of(WAYS)
def test_stop_leaves_the_model_from_before_the_bad_update(train):
    expected, _ = train([0, 1])
    safesummary.install(bad_update="stop")
    found, error = train(ALL)
    assert_same(found, expected, to_the_bit=train is not WAYS["fit with XLA"])
    assert (error.step, error.finding) == (3, *safesummary.status().findings)
    assert str(error).startswith("safesummary: stopping: update 3 was not finite, and was not")
    assert "The batch was already bad" in str(error)


@tf2
@every_way
def test_a_model_that_was_stopped_can_be_trained_on(wrap):
    safesummary.install(bad_update="stop")
    step = stepper(root, wrap, keras.optimizers.SGD(0.1))
    for attempt in (1, 2):
        before = step.weight.numpy()
        with pytest.raises(safesummary.Diverged):
            step(0 * ONES), safesummary.status(), step(ONES)
        assert (step.weight.numpy() == before).all()
        step(ONES)
        assert (step.weight.numpy() < before).all()
        assert len(safesummary.status().findings) == attempt


@tf2
@every_way
def test_a_run_that_skips_everything_is_stopped_with_its_latest_cause(wrap):
    safesummary.install(bad_update="skip")
    step = stepper(root, wrap)
    step(0 * ONES)
    with pytest.raises(
        safesummary.Diverged, match="the last 20 updates were all skipped"
    ) as caught:
        for _ in range(monitor.LONG_ROW):
            step(-ONES), safesummary.status()
    assert "the sqrt of a negative number" in caught.value.finding.text


@tf2
@every_way
def test_many_calls_on_one_bad_batch_do_not_stop_a_run_that_has_been_sound(wrap, said):
    safesummary.install(bad_update="skip")
    step = stepper(tf.square, wrap, tf.keras.optimizers.SGD(0.1))
    for batch in [ONES, *[ONES * np.nan] * 80, ONES]:
        step(batch)
    assert safesummary.status().skipped_updates == 80
    assert step.weight.numpy() == pytest.approx([0.16, 0.16])
    assert sum("The run stops if that reaches 1,000." in line for line in said()) == 1


@tf2
def test_weights_that_the_optimizer_itself_spoils_end_the_run():
    safesummary.install(bad_update="skip")
    step = stepper(tf.square, WRAPS["eager"], adam_without_epsilon())
    with pytest.raises(safesummary.Diverged, match="the weights themselves are not finite"):
        step(0 * ONES)


@tf2
def test_loss_scaling_keeps_its_own_skips():
    def train():
        optimizer = keras.mixed_precision.LossScaleOptimizer(adam(), initial_scale=2.0**127)
        return skipping.in_fit(GOOD, lambda: optimizer)[0]

    expected = train()
    safesummary.install(bad_update="stop")
    assert_same(train(), expected)
    assert safesummary.status().skipped_updates == 0


@tf2
def test_the_log_the_report_and_the_digest_count_the_skips(log, said):
    safesummary.install(bad_update="skip")
    model = network()
    model.compile(adam(), "mse")
    x, callback = np.concatenate(BATCHES), keras.callbacks.TensorBoard(log.path, write_graph=False)
    history = model.fit(x, np.ones(48), 8, 3, shuffle=False, verbose=0, callbacks=[callback])
    assert np.isfinite(history.history["loss"]).all()
    assert log["watch/skipped_updates"][18] == 3 and 3 not in log["watch/gradient_norm"]
    report = safesummary.report(log.path)
    (run,) = report.runs
    assert (run.verdict, run.diverged, run.skipped_updates) == ("survived", False, 3)
    assert str(report).startswith("Run train: survived: 3 updates skipped, and training went on")
    assert run.advice.startswith("It lost 3 of 18 updates")
    ledger.say_digest()
    assert said()[-1] == "safesummary: this run skipped 3 of its updates, as `bad_update` asked."


@needs_estimator
def test_an_estimator_skips_its_bad_batch(tmp_path):
    def model_fn(features, mode):
        loss = tf.reduce_mean(tf.square(features * v1.get_variable("w", initializer=1.0)))
        train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def train(batches, directory):
        config = tf.estimator.RunConfig(str(tmp_path / directory), save_summary_steps=None)
        estimator = tf.estimator.Estimator(model_fn, config=config)
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(BATCHES[batches]))
        v1.summary.FileWriterCache.clear()
        return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}

    expected = train(GOOD, "stock")
    safesummary.install(bad_update="skip", estimator_nan_loss="continue")
    assert train(ALL, "skipping") == expected


def test_it_says_before_the_first_step_where_it_cannot_skip(said):
    safesummary.install(bad_update="skip")
    with tf.Graph().as_default(), v1.Session() as running:
        weight = v1.get_variable("w", initializer=1.0, use_resource=True)
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        running.make_callable(optimizer.minimize(weight * 1))
        tf.cond(tf.constant(True), lambda: optimizer.minimize(weight * 1), tf.no_op)
    through_callable, in_cond = said()
    assert through_callable.endswith("That update is not watched, and cannot be skipped.")
    assert in_cond.endswith("left this update unwatched, and cannot skip it.")


def test_both_options_imply_watch_and_a_path_keeps_its_case():
    for chosen in ({"bad_update": "stop"}, {"save_findings": "Here"}):
        with safesummary.install(**chosen):
            assert options.current().watch and hasattr(v1.Session.run, "__stock__")
    assert options.parse("save_findings", "Runs/7", "--save-findings") == "Runs/7"


@tf2
def test_an_eager_skip_names_a_layer_that_ran_outside_the_tape():
    safesummary.install(bad_update="skip")
    teacher, step = network(), stepper(tf.square, WRAPS["eager"])
    for batch in BATCHES:
        step(teacher(batch, training=True))
    (found,) = safesummary.status().findings
    assert "skipped, but NaN or Inf is still in '" in found.text and "moving_mean'" in found.text


@pytest.mark.slow
@tf2
@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 looks at all replicas")
@pytest.mark.parametrize(
    ("mode", "words"),
    [("skip", "looks only at the first replica"), ("apply", "misses an overflow")],
)
def test_an_overflow_that_loss_scaling_misses_on_a_second_replica_is_explained(mode, words):
    safesummary.install(watch=True, bad_update=mode)
    with two_replicas().scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.fit(np.zeros(6), np.float32([0, 0, 0, 50, 0, 0]), 2, shuffle=False, verbose=0)
    (finding,) = safesummary.status().findings
    assert finding.update == 2 and words in finding.text
    assert np.isfinite(model.get_weights()[1]).all() == (mode == "skip")


@tf2
@pytest.mark.parametrize(("mode", "headline"), [("skip", "flagged by"), ("stop", "stopped by")])
def test_a_run_that_ends_in_skips_or_is_stopped_has_not_survived(mode, headline, log):
    safesummary.install(bad_update=mode)
    model = network()
    model.compile("sgd", "mse")
    with safesummary.create_file_writer(log.path).as_default():
        error = stopping(lambda: [model.train_on_batch(BATCHES[2], np.ones(8)) for _ in range(3)])
    assert safesummary.status().skipped_updates == (1 if error else 3)
    assert headline in str(safesummary.report(log.path)).splitlines()[0]


@pytest.mark.slow
@tf2
@pytest.mark.parametrize(("mode", "calls", "applied"), [("skip", 6, 5), ("stop", 3, 2)])
def test_two_workers_decide_alike(mode, calls, applied):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        program = ROOT / "tests" / "programs" / "two_workers.py"
        done = succeeded(python(program, TF_CONFIG=config, SAFESUMMARY_BAD_UPDATE=mode))
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(work, (0, 1)))
    weight = pytest.approx([1 - 0.02 * applied] * 2)
    assert results == [[calls, weight, 1, findings] for findings in (0, 1)]
