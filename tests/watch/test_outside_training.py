"""Watch in Keras' validation, `evaluate` and `predict`."""

import pickle

import numpy as np
import pytest
from support import INF, NAN, quick_if
from watching import finding, fit, holds, keras, table, two_replicas, watched

import safesummary

pytestmark = [pytest.mark.tf2, *watched]

WAYS = {
    "traced": {},
    "XLA": {"jit_compile": True},
    "eager": {"run_eagerly": True},
    "several steps a call": {"steps_per_execution": 2},
}
TARGETS = np.ones([14, 1], "f")


def model(*layers, **compiled):
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1)])
    made.compile("sgd", "mse", **{"jit_compile": False, **compiled})
    return made


def with_nan_in_the_short_last_batch():
    x = table(14)
    x[13, 2] = NAN
    return x


def call(made, where, x):
    if where == "predict":
        return made.predict(x, batch_size=4, verbose=0)
    return made.evaluate(x, TARGETS, batch_size=4, verbose=0)


@quick_if(lambda way, where: way == "traced" or (way, where) == ("eager", "evaluate"))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("where", ["evaluate", "predict"])
def test_a_bad_batch_is_named_and_the_results_are_stocks(way, where):
    x = with_nan_in_the_short_last_batch()
    watching = model(**WAYS[way])
    found = [call(watching, where, table(14))]
    assert not safesummary.status().findings
    found += [call(watching, where, x) for _ in range(2)]
    holds("its batch 4", "x has NaN in row 1, in column 2")
    assert (finding().where, *list(vars(finding()).values())[:5]) == (
        where,
        0,
        None,
        None,
        "batch",
        "x",
    )
    safesummary.uninstall()
    stock = model(**WAYS[way])
    np.testing.assert_array_equal(found, [call(stock, where, each) for each in (table(14), x, x)])


@pytest.mark.parametrize("mode", ["apply", "stop"])
def test_validation_is_explained_once_and_stops_nothing(mode, log):
    safesummary.configure(bad_update=mode)
    held_out = with_nan_in_the_short_last_batch(), TARGETS
    board = keras.callbacks.TensorBoard(log.path, write_graph=False)
    history = fit(model(), table(), validation_data=held_out, epochs=3, callbacks=[board])
    assert len(history.epoch) == 3 and not safesummary.status().skipped_updates
    assert finding().text.startswith(
        "the validation loss in epoch 1 is not finite, first in its batch 4"
    )
    copy = pickle.loads(pickle.dumps(finding()))
    assert (copy.where, copy.update, copy.epoch, copy.batch) == ("validation", 4, 1, None)
    training, validation = safesummary.report(log.path).runs
    assert (training.verdict, validation.finding) == ("clean", finding().text)


@quick_if(lambda way: way == "traced")
@pytest.mark.parametrize("way", WAYS)
def test_a_negative_variance_is_named_once_for_all_calls(way):
    norm = keras.layers.BatchNormalization(name="norm")
    made = model(norm, **WAYS[way])
    norm.moving_variance.assign([1.0, -0.5, 1.0])
    call(made, "evaluate", table(14))
    call(made, "predict", table(14))
    holds("in its op Rsqrt", "moving_variance', and not from the batch")
    assert (finding().origin, finding().layer) == ("forward", "norm")


def test_an_inf_among_predictions_is_meant():
    made = keras.Sequential(
        [keras.Input([3]), keras.layers.Lambda(lambda x: x + np.float32([0, INF, -INF]))]
    )
    assert np.isinf(made.predict_on_batch(table())).any() and not safesummary.status().findings


def test_an_undefined_metric_gets_no_finding():
    def relative_loss(truth, guess):
        return 0 * guess / 0

    made = model(metrics=[relative_loss])
    assert np.isnan(call(made, "evaluate", table(14))[1]) and not safesummary.status().findings


def test_weights_that_training_has_spoiled_get_no_second_finding():
    fit(model(), NAN * table(), validation_data=(table(14), TARGETS))
    assert finding().where == "training"


@pytest.mark.slow
def test_the_replica_with_the_bad_row_is_named():
    with two_replicas().scope():
        made = model()
    call(made, "evaluate", with_nan_in_the_short_last_batch())
    holds("replica 1's x has NaN in row 0, in column 2")


@pytest.mark.slow
def test_an_export_holds_none_of_our_ops(tmp_path):
    made = model()
    call(made, "predict", table(14))
    getattr(made, "export", made.save)(str(tmp_path / "saved"))
    saved = (tmp_path / "saved" / "saved_model.pb").read_bytes()
    assert b"MatMul" in saved and b"L2Loss" not in saved and b"safesummary" not in saved


def test_a_finding_after_fit_reaches_the_report_of_that_run(log):
    made = model()
    fit(made, table(), callbacks=[keras.callbacks.TensorBoard(log.path, write_graph=False)])
    call(made, "predict", with_nan_in_the_short_last_batch())
    headline, first, *_ = str(safesummary.report(log.path)).splitlines()
    assert headline == "Run train: flagged by watch: not finite, outside training"
    assert first == "  predict gives NaN, first in its batch 4."
