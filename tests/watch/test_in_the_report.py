"""What the report makes of a watched run."""

import numpy as np
import tensorflow as tf
from support import NAN, v1
from watching import ONES, fit_layers, keras, root, stepper, table, tf2, watched

import safesummary
from safesummary._watch.decide.wording import ELSEWHERE

pytestmark = watched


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
def test_the_report_does_not_advise_watch_for_the_evaluation_of_a_watched_run(log):
    callback = keras.callbacks.TensorBoard(log.path, write_graph=False)
    held_out = NAN * table(), np.ones([16, 1])
    fit_layers([keras.layers.Dense(1)], table(), validation_data=held_out, callbacks=[callback])
    _, evaluation = safesummary.report(log.path).runs
    assert evaluation.advice.startswith("Start from the finding above, which is not about a")
    assert "finds the cause" not in evaluation.advice
