"""A watched run in a notebook, and in the report."""

import numpy as np
import tensorflow as tf
from support import NAN, Log, v1
from watching import ONES, every_way, fit_layers, holds, keras, root, stepper, table, tf2, watched

import safesummary
from safesummary._core.findings import ELSEWHERE

pytestmark = watched


@tf2
@every_way
def test_after_a_reset_the_same_step_is_explained_again(wrap):
    step = stepper(root, wrap)
    step(0 * ONES)
    step.weight.assign([1, 1])
    safesummary.reset()
    step(-ONES)
    holds("the sqrt of a negative number is NaN")


@tf2
def test_a_rerun_that_was_fixed_is_no_longer_diverged(log):
    steps = []
    for value in (0, 0, 1):
        steps.append(stepper(root))
        with safesummary.create_file_writer(log.path).as_default():
            for x in (ONES, value * ONES, ONES, ONES):
                steps[-1](x)
    (run,) = safesummary.report(log.path).runs
    assert (run.verdict, run.finding) == ("abandoned", None)


def test_the_report_prefers_the_worker_that_saw_the_cause(log):
    with tf.Graph().as_default():
        writer = v1.summary.FileWriter(log.path)
        for step, words in [(5, f"so {ELSEWHERE}"), (9, "later"), (5, "the batch was bad")]:
            value = v1.Summary.Value(tag="watch/finding", tensor=v1.make_tensor_proto(words))
            writer.add_summary(v1.Summary(value=[value]), step)
        writer.close()
    assert safesummary.report(log.path).runs[0].finding == "the batch was bad\n\nlater"


@tf2
def test_a_workers_finding_outlives_the_directory_that_keras_deletes(log):
    with safesummary.create_file_writer(log.path + "/workertemp_1/train").as_default():
        stepper(root)(0 * ONES)
    assert Log(log.path + "/train").steps("watch/finding") == [1]


@tf2
def test_the_report_does_not_advise_watch_for_the_evaluation_of_a_watched_run(log):
    callback = keras.callbacks.TensorBoard(log.path, write_graph=False)
    held_out = NAN * table(), np.ones([16, 1])
    fit_layers([keras.layers.Dense(1)], table(), validation_data=held_out, callbacks=[callback])
    _, evaluation = safesummary.report(log.path).runs
    assert evaluation.advice.startswith("Start from the finding above, which is not about a")
    assert "finds the cause" not in evaluation.advice


@tf2
def test_the_digest_points_to_no_log_where_there_is_none(said):
    stepper(root)(0 * ONES)
    safesummary._core.ledger.say_digest()
    assert (
        said()[-1] == "safesummary: this run was first not finite at update 1, as explained above."
    )
