"""TF2 writers that are part of a graph, and Keras' callback for graph mode."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from support import INF, NAN, Log, v1

import safesummary
from safesummary._portable import unrun

LOSSES = [1, NAN, 2, INF, NAN, NAN, NAN, 3, NAN]


def log_step(tag, loss, step):
    return [
        safesummary.scalar(f"{tag}/loss", loss, step),
        safesummary.histogram(f"{tag}/some", tf.stack([loss, 1.0, 2.0]), step),
        safesummary.histogram(f"{tag}/all", tf.stack([loss]), step),
    ]


def in_function(path, tag, losses, **kind):
    writer = safesummary.create_file_writer(path, **kind)
    body = tf.function(log_step, autograph=False)
    with writer.as_default():
        for step, loss in enumerate(losses):
            body(tag, tf.constant(loss, tf.float32), tf.constant(step, tf.int64))
    writer.close()


def in_session(path, tag, losses, device=""):
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto()) as session:
        with tf.device(device):
            loss, step = v1.placeholder(tf.float32, []), v1.placeholder(tf.int64, [])
        writer = safesummary.create_file_writer(path)
        with writer.as_default(), tf.device(device):
            writes = log_step(tag, loss, step)
        session.run(writer.init())
        for number, value in enumerate(losses):
            session.run(writes, {loss: value, step: number})
        session.run(writer.close())


IN_GRAPH = {
    "trackable": lambda *args: in_function(*args, experimental_trackable=True),
    "session": in_session,
    "pinned": lambda *args: in_session(*args, "/gpu:0"),
}


@pytest.mark.tf2
@pytest.mark.parametrize(
    "kind", ["trackable", "session", pytest.param("pinned", marks=pytest.mark.gpu)]
)
def test_it_differs_from_a_live_writer_only_as_the_manual_says(kind, tmp_path):
    live, graph = Log(tmp_path / "live"), Log(tmp_path / "graph")
    in_function(live.path, kind, LOSSES)
    IN_GRAPH[kind](graph.path, kind, LOSSES)

    def written(log):
        return {(step, v.tag): v.SerializeToString() for step, v in log.everything()}

    assert written(graph).items() <= written(live).items()
    missing = {key for key in written(live) if key not in written(graph)}
    roll_up = {key for key in missing if key[1].startswith("!nonfinite/")}
    assert roll_up and missing - roll_up == {(8, f"{kind}/loss")}
    first, second = (safesummary.report(log.path).runs[0] for log in (live, graph))
    assert (first.verdict, first.onset_step) == (second.verdict, second.onset_step)

    # A new tag stands for a new process, which has not seen the tag finite.
    in_function(live.path, f"{kind}/resumed", [NAN] * 4)
    IN_GRAPH[kind](graph.path, f"{kind}/resumed", [NAN] * 4)
    assert [log.steps(f"{kind}/resumed/loss") for log in (live, graph)] == [[2], []]
    assert live.fractions(f"{kind}/resumed/loss") == graph.fractions(f"{kind}/resumed/loss")


@pytest.fixture
def nothing_built(monkeypatch):
    safesummary.status()  # takes in what earlier Sessions ran
    monkeypatch.setattr(unrun, "_steps", collections.defaultdict(set))
    monkeypatch.setattr(unrun, "_ran", set())


ADVICE = "; in graph mode, run writer.init() once, and then the op that each summary returns."


@pytest.mark.tf2
@pytest.mark.lenient
@pytest.mark.parametrize("is_run", [False, True])
def test_logging_in_eager_style_is_told_that_nothing_is_written(is_run, nothing_built, log, said):
    with tf.Graph().as_default(), v1.Session() as session:
        writer = safesummary.create_file_writer(log.path)
        session.run(writer.init())
        with writer.as_default():
            for step in range(5):
                written = safesummary.scalar("loss", 1.0, step)
                session.run(written if is_run else [])
        session.run(writer.close())
    unrun.say_if_none_ran()
    assert len(log.steps("loss")) == 5 * is_run
    assert safesummary.status().dropped == ({} if is_run else {"not run": 5})
    ending = f"): no Session has run this summary, which was built for 3 steps{ADVICE}"
    assert [line.endswith(ending) for line in said()] == [True] * (not is_run)


@pytest.mark.tf2
def test_summaries_that_are_never_fetched_are_named_at_exit(nothing_built, log, said):
    in_session(log.path, "idle", [])
    unrun.say_if_none_ran()
    assert said() == [
        f"safesummary: no Session wrote 'idle/loss' or any other TF2 summary of its graph{ADVICE}"
    ]


@pytest.mark.lenient
def test_keras_graph_mode_callback_loses_only_the_metric_that_is_no_number(log, said):
    has_keras_2 = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16)
    keras = v1.keras if has_keras_2 else pytest.importorskip("tf_keras.api._v1.keras")

    def run(path):
        with tf.Graph().as_default(), v1.Session():
            model = keras.Sequential([keras.layers.Dense(1, input_shape=[1])])
            model.compile("sgd", "mse")
            board = keras.callbacks.TensorBoard(path, write_graph=False, profile_batch=0)
            board.set_model(model)
            board.on_epoch_end(0, {"each": np.ones(3), "loss": np.float32(2)})
            board.on_train_end()

    with pytest.raises(ValueError, match="size 1"):
        run(log.path + "/stock")
    safesummary.install()
    run(log.path)
    (line,) = said()
    assert line.startswith("safesummary: 'epoch_each' (") and line.endswith("; skipped it.")
    assert log["epoch_loss"] == {0: 2}
