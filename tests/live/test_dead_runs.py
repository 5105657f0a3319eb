"""What the log and the terminal show of a run that goes bad."""

import numpy as np
import pytest
import tensorflow as tf
from support import INF, IS_V1, NAN, Log, in_mode, python, succeeded, v1

import safesummary
import safesummary.v1


def log_scalars(log, values, mode="eager", tag="loss"):
    writer = safesummary.create_file_writer(log.path)
    body = in_mode(mode, lambda x, step: safesummary.scalar(tag, x, step))
    with writer.as_default():
        for step, value in enumerate(values):
            body(tf.constant(value, tf.float32), tf.constant(step, tf.int64))
    return writer


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize(
    "values, flushed, closed",
    [
        ([1, NAN, 2, NAN, NAN, 3], {0: 1, 2: 2, 5: 3}, {}),
        ([1, NAN, NAN, INF, NAN, NAN], {0: 1, 3: INF}, {}),
        ([1, NAN, NAN], {0: 1}, {2: NAN}),
        ([NAN] * 5, {}, {}),
    ],
)
def test_a_scalar_that_stays_bad_gets_one_point(values, flushed, closed, mode, log):
    writer = log_scalars(log, values, mode)
    np.testing.assert_equal(log["loss"], flushed)
    writer.close()
    np.testing.assert_equal(log["loss"], {**flushed, **closed})
    assert len(log.steps("loss")) == len(flushed) + len(closed)


@pytest.mark.tf2
def test_a_scalar_that_was_finite_before_the_run_was_resumed_gets_one_bad_point(log):
    log_scalars(log, [1]).close()
    safesummary.reset()
    log_scalars(log, [NAN] * 5).close()
    np.testing.assert_equal(log["loss"], {0: 1, 2: NAN})


@pytest.mark.tf2
def test_a_scalar_whose_writer_is_part_of_the_graph_gets_one_bad_point(log):
    writer = safesummary.create_file_writer(log.path, experimental_trackable=True)
    body = in_mode("function", lambda x, step: safesummary.scalar(log.path, x, step))
    with writer.as_default():
        for step, value in enumerate([NAN] * 4 + [1.0, NAN, 2.0] + [NAN] * 5):
            body(tf.constant(value), tf.constant(step, tf.int64))
    np.testing.assert_equal(log[log.path], {4: 1, 6: 2, 9: NAN})


@pytest.mark.slow
@pytest.mark.tf2
def test_it_gets_it_when_the_program_ends_or_a_worker_that_has_no_exit_handlers(tmp_path):
    source = """
import concurrent.futures, multiprocessing, safesummary
writers = []
def trial(logdir, api=safesummary):
    writers.append(api.create_file_writer(logdir))
    writers[-1].set_as_default()
    safesummary.scalar("loss", 0.25, 0), safesummary.scalar("loss", float("nan"), 1)
def flushed_trial(logdir):
    trial(logdir)
    writers[-1].flush()
for kind in (multiprocessing.Pool, concurrent.futures.ProcessPoolExecutor):
    with kind(1) as pool:
        list(pool.map(flushed_trial, [kind.__name__]))
import tensorflow as tf
trial("ours"), trial("stock", tf.summary)
"""
    succeeded(python("-c", source, cwd=tmp_path))
    for name in ("Pool", "ProcessPoolExecutor", "ours", "stock"):
        np.testing.assert_equal(Log(tmp_path / name)["loss"], {0: 0.25, 1: NAN}, name)


@pytest.mark.tf2
def test_runs_share_no_warnings_or_streaks(tmp_path, said):
    safesummary.configure(stop_after=3)
    train, validation, trial = (Log(tmp_path / name) for name in ("train", "validation", "trial"))
    log_scalars(trial, [NAN, NAN])
    with pytest.raises(safesummary.Diverged) as caught:
        for _ in range(9):
            log_scalars(train, [NAN]), log_scalars(validation, [1])
    assert len(train.steps("nonfinite/loss/nan")) == 3
    assert (caught.value.tag, caught.value.step, caught.value.run) == ("loss", 0, train.path)
    assert str(caught.value).endswith(f"It began with 'loss' at step 0 in {train.path}.")
    assert [line.split(": ")[1] for line in said()] == [
        f"'loss' is not finite at step 0 in {run.path}" for run in (trial, train)
    ]
    assert safesummary.status().nonfinite == {"loss": (0, 0, 5, 5, 0, 0)}


@pytest.mark.tf2
def test_many_bad_tags_are_counted_in_the_terminal_and_rolled_up_in_the_log(log, said):
    bad_at = {0: 0, 1: 40, 2: 41, 3: 2, 4: 0}
    # No timer: it would count the tags of a step that is still being logged.
    writer = safesummary.create_file_writer(log.path, 10**6, 10**9)
    with writer.as_default():
        for step, bad in bad_at.items():
            for index in range(50):
                safesummary.histogram(f"<b>{index}", [1.0, NAN if index < bad else 2.0], step)
    assert log["!nonfinite/tags"] == {0: 0, 1: 40, 2: 41, 3: 2, 4: 0}
    (onset,) = log["!nonfinite/onset"].values()
    assert onset.item().startswith(b"First logged as not finite at step 1:\n\n    <b>0\n")
    assert [line.split("'")[1] for line in said()[:5]] == [f"<b>{n}" for n in range(5)]
    assert said()[5:] == [
        f"safesummary: 36 more tags are not finite in {log.path}. See !nonfinite/tags"
    ]


@pytest.mark.tf2
def test_a_clean_run_has_no_roll_up(log):
    log_scalars(log, [1, 2]).close()
    assert {value.tag for _, value in log.everything()} == {"loss", "nonfinite/loss/fraction"}


def test_a_session_names_the_first_few_tags_and_status_counts_every_record(said):
    # Summaries that run at the same instant can each take the last place among the named ones.
    one_by_one = v1.ConfigProto(inter_op_parallelism_threads=-1)
    with tf.Graph().as_default(), v1.Session(config=one_by_one) as session:
        merged = v1.summary.merge([safesummary.v1.histogram(t, [NAN, INF]) for t in "abcdefgh"])
        for _ in range(3):
            session.run(merged)
    more = "safesummary: more tags are not finite. `safesummary report LOGDIR` lists them."
    assert said().count(more) == 1 and len(said()) == 6
    expected = {} if IS_V1 else dict.fromkeys("abcdefgh", (None, None, 3, 3, 3, 0))
    assert safesummary.status().nonfinite == expected


def hand_built(value):
    return v1.Summary(value=[v1.Summary.Value(tag="loss", simple_value=value)])


@pytest.mark.parametrize("way", ["add_summary", pytest.param("raw", marks=pytest.mark.tf2)])
def test_a_summary_built_by_hand_is_counted_and_left_as_it_is(way, log, said):
    safesummary.configure(stop_after=3)
    with pytest.raises(safesummary.Diverged):
        if way == "raw":
            safesummary.create_file_writer(log.path).set_as_default()
            for step, value in enumerate([1] + [NAN] * 9):
                safesummary.experimental.write_raw_pb(hand_built(value).SerializeToString(), step)
        with tf.Graph().as_default():
            writer = safesummary.v1.FileWriter(log.path)
            for step, value in enumerate([1] + [NAN] * 9):
                writer.add_summary(hand_built(value), step)
    np.testing.assert_equal(log["loss"], {0: 1, 1: NAN, 2: NAN, 3: NAN})
    assert log.fractions("loss") == {0: 0, 1: 1, 2: 1, 3: 1} and log.counts("loss", 1) == [1, 0, 0]
    assert said() == [
        f"safesummary: 'loss' is not finite at step 1 in {log.path}: 1 NaN, 0 +Inf and 0 -Inf "
        "out of 1; logged it anyway. See nonfinite/loss/fraction"
    ]


@pytest.mark.slow
def test_stop_after_says_so_if_it_had_nothing_to_judge():
    process = python("-c", "import safesummary, tensorflow", SAFESUMMARY_STOP_AFTER="3")
    assert succeeded(process).stderr.splitlines()[-1] == (
        "safesummary: stop_after is set, but nothing was logged for it to judge. "
        "Log the loss, as Keras' TensorBoard callback does, or add --watch."
    )


@pytest.mark.tf2
def test_reset_forgets_what_was_seen_and_said(log, said):
    for _ in range(2):
        log_scalars(log, [NAN])
        safesummary.reset()
    assert safesummary.status() == safesummary.Status({}, {}) and len(said()) == 2
