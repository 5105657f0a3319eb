"""Gradients that are huge but finite."""

import numpy as np
import pytest
import tensorflow as tf
from support import quick_if, v1
from watching import ONES, WRAPS, every_way, fit, keras, stepper, table, tf2, two_ways

import safesummary
from safesummary import _cli

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(step, sizes):
    """The gradient of each of the two weights is 3 times each size."""
    for size in sizes:
        step(tf.constant(np.float32(size) * ONES))
    return safesummary.status()


def linear(wrap, optimizer=None):
    return stepper(lambda h: h, wrap, optimizer or keras.optimizers.SGD(1.0))


@tf2
@every_way
def test_watch_tells_of_the_first_spike_and_changes_nothing(wrap):
    safesummary.install(watch=True)
    step = linear(wrap)
    outlier = np.float32([[1, 1], [1, 1], [1, -9999]])
    status = run(step, [*[1] * 12, outlier, 1, 1e9])
    (warning,) = status.warnings
    assert warning.text.splitlines() == [
        "update 13 has a spike in its gradients.",
        "  Their norm is 1e+04, where the recent peak was 4.24.",
        "  Most of that is in 'w'.",
        "  x reaches -9999 in row 2, column 1, where the median size is 1.",
        "  The update was applied. Clip the gradients, or leave it out with --skip-spikes.",
    ]
    assert (warning.kind, warning.outcome, warning.culprit) == ("spike", "applied", "x")
    assert not (status.findings or status.skipped_updates)
    assert step.weight.numpy()[0] == pytest.approx(-3e9)


def test_a_session_names_the_extreme_value_of_a_spike():
    safesummary.install(watch=True)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [3], "x")
        weight = v1.get_variable("w", initializer=1.0)
        train = v1.train.GradientDescentOptimizer(0.0).minimize(tf.reduce_sum(x * weight))
        session.run(weight.initializer)
        for value in [1] * 12 + [1e6]:
            session.run(train, {x: [1, value, 1]})
    assert "x:0 reaches 1e+06 in row 1," in safesummary.status().warnings[0].text


@tf2
@pytest.mark.parametrize("stands_out", [False, True])
def test_a_nan_right_after_a_spike_keeps_its_evidence_and_points_back(stands_out):
    safesummary.install(watch=True)
    step = stepper(tf.square, optimizer=keras.optimizers.SGD(1e-3))
    outlier = np.float32([[1, 1], [1, 1], [1e9, 1]]) if stands_out else 1e9
    status = run(step, [*[1] * 12, outlier, 1e9, 1e9])
    (finding,) = status.findings
    assert finding.origin in ("forward", "backward") and "Born in" in finding.text
    extreme = ", where x had an extreme value" * stands_out
    assert finding.text.endswith(f"The gradients first had a spike at update 13{extreme}.")
    assert ("x reaches" in status.warnings[0].text) == stands_out


@tf2
@two_ways
def test_after_three_skipped_spikes_their_size_is_normal(wrap, said):
    safesummary.install(skip_spikes=True)
    step = linear(wrap)
    status = run(step, [*[1] * 12, 1e3, 1e3, 1, *[1e3] * 5])
    assert step.weight[0] == 1 - 3 * 13 - 2 * 3e3 and status.skipped_updates == 5
    assert [each.outcome for each in status.warnings] == ["undone"] and not status.findings
    assert sum("from now on a gradient norm of 4.24e+03 counts as normal" in x for x in said()) == 1


@tf2
@every_way
@pytest.mark.parametrize("options", [{"skip_spikes": True}, {"bad_update": "skip"}])
def test_a_skipped_spike_right_after_a_nan_is_told(wrap, options):
    safesummary.install(**options)
    step = linear(wrap, keras.optimizers.Adam())
    status = run(step, [*[1] * 12, np.nan, 1e20, 1])
    assert [(each.update, each.outcome) for each in status.findings] == [(13, "undone")]
    assert [(each.update, each.outcome) for each in status.warnings] == [(14, "undone")]


@tf2
def test_the_peak_fades_and_needs_ten_updates():
    safesummary.install(skip_spikes=True)
    step = linear(WRAPS["eager"], keras.optimizers.SGD(0.0))
    assert run(step, [1] * 9 + [1e3] + [1] * 60 + [5e4]).skipped_updates == 0
    assert run(step, [1] * 80 + [3e6]).skipped_updates == 1


@tf2
def test_a_spike_is_judged_without_its_loss_scale():
    safesummary.install(skip_spikes=True)
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.0), initial_scale=2.0**20, dynamic_growth_steps=2
    )
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    x = 1e-3 * table(64)
    y = np.full([64, 1], 1e-3)
    y[[50, 60]] = [[10], [1e4]]  # the first is far above the others, but below 100 times 1
    fit(model, x, y)
    assert [each.update for each in safesummary.status().warnings] == [16]


@tf2
@quick_if(lambda name, options, wrap: wrap is tf.function)
@two_ways
@pytest.mark.parametrize(
    "name, options",
    [
        *((name, {}) for name in ("Adam", "RMSprop", "Adagrad", "SGD", "Adamax")),
        ("SGD", {"global_clipnorm": 1.0}),
        ("SGD", {"clipnorm": 1.0}),
        ("Adam", {"clipvalue": 1.0}),
    ],
)
def test_an_update_is_skipped_if_its_optimizer_would_overflow(name, options, wrap):
    safesummary.install(bad_update="skip")
    optimizer = getattr(keras.optimizers, name)(1e-3, **options)
    status = run(linear(wrap, optimizer), [1, 1e18, 1e20, 1])
    copes = "clipvalue" in options or (name in ("SGD", "Adamax") and not options)
    assert status.skipped_updates == (not copes) and int(optimizer.iterations) == 3 + copes
    own = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    assert all(np.isfinite(variable.numpy()).all() for variable in own)
    assert copes or "too large for its optimizer" in status.warnings[0].text


def fit_and_report(path, x, y, loss="mse", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.01), loss)
    board = keras.callbacks.TensorBoard(str(path), write_graph=False)
    fit(model, x, y, batch_size=32, callbacks=[board], **options)
    return model.get_weights(), safesummary.report(path).runs[0], _cli.main(["report", str(path)])


@tf2
@pytest.mark.parametrize("skip_spikes", [False, True])
def test_a_spike_is_flagged_if_the_loss_did_not_come_back(skip_spikes, tmp_path):
    safesummary.install(bad_update="skip", skip_spikes=skip_spikes)
    x = table(32 * 300)
    y = x.sum(1, keepdims=True)
    y[32 * 260] = 1e9
    _, run, code = fit_and_report(tmp_path, x, y)
    assert (run.verdict, run.ending) == (
        ("survived", None) if skip_spikes else ("flagged", "set back")
    )
    assert (
        "update 261 (epoch 1, batch 261) has a spike" in (run.finding or run.warnings[0])
        and code == 1
    )


@tf2
@pytest.mark.slow
def test_a_class_weight_of_1000_keeps_stocks_weights_and_exit_code(tmp_path):
    x = table(32 * 300)
    is_rare = np.arange(len(x)).reshape(-1, 1) % 3200 == 3000
    given = x, is_rare, keras.losses.BinaryCrossentropy(from_logits=True)
    expected, *_ = fit_and_report(tmp_path / "stock", *given, class_weight={0: 1, 1: 1000})
    safesummary.install(bad_update="skip")
    found, run, code = fit_and_report(tmp_path / "skip", *given, class_weight={0: 1, 1: 1000})
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one, other, atol=1e-3)
    assert (run.verdict, len(run.warnings), code) == ("clean", 1, 0)


@tf2
def test_skip_spikes_reaches_a_model_that_has_run_and_apply_ends_it():
    safesummary.install(bad_update="skip")
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    fit(model, table(64))
    for options in ({"skip_spikes": True}, {"bad_update": "apply"}):
        safesummary.configure(**options)
        fit(model, 1e6 * table(4))
        assert safesummary.status().skipped_updates == 1


@tf2
def test_a_second_fit_on_larger_targets_is_not_flagged(tmp_path):
    safesummary.install(watch=True)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    for size in (1, 1e4):
        board = keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
        fit(model, table(128), size * table(128, 1), callbacks=[board])
    (run,) = safesummary.report(tmp_path).runs
    assert run.warnings and run.verdict == "clean"
