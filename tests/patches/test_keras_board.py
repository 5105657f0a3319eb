"""Keras' TensorBoard callback under `install()`, and the tracing functions that it uses."""

import importlib.util
import io
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import Log, command, script, succeeded
from tensorflow.python.ops import summary_ops_v2

import safesummary

pytestmark = pytest.mark.tf2


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def counts_batches(keras):
    if keras.__version__.startswith("3.4."):
        pytest.skip("this Keras logs every batch at step 0, on stock too")


def model_of(keras, *layers):
    model = keras.Sequential([keras.Input([2]), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def fit(model, *callbacks, batches=4, **more):
    x = np.ones([batches, 2])
    return model.fit(x, x[:, 0], batch_size=1, verbose=0, callbacks=list(callbacks), **more)


def steps_of(path, name):
    log = Log(path)
    return [step for tag in log.tags() if tag.endswith(name) for step in log.steps(tag)]


@pytest.mark.lenient
def test_a_fault_in_one_step_of_a_hook_costs_only_that_step(keras, tmp_path, said):
    class Frail(keras.Sequential):
        def save_weights(self, *args, **kwargs):
            raise OSError("no room")

    def run(name):
        (tmp_path / name).mkdir()
        model = Frail([keras.Input([2]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        board = keras.callbacks.TensorBoard(str(tmp_path / name), 1, embeddings_freq=1)
        fit(model, board, epochs=2)

    with pytest.raises((OSError, ImportError)):
        run("stock")
    safesummary.install()
    run("ours")
    assert Log(tmp_path / "ours").steps("epoch_loss") == [0, 1]
    (line,) = (line for line in said() if "_log_embeddings" in line)
    assert line.startswith("safesummary: 'TensorBoard._log_embeddings' (")
    assert line.endswith("OSError: no room; skipped it.")


@pytest.mark.lenient
def test_one_bad_weight_does_not_cost_the_other_histograms(keras, tmp_path, said):
    class Nameless(keras.layers.Dense):
        """As the vocabulary of a TextVectorization is in Keras 2."""

        logging = False

        @property
        def weights(self):
            return [object()] * self.logging + super().weights

    def run(name):
        model = model_of(keras, Nameless(2))
        board = keras.callbacks.TensorBoard(str(tmp_path / name), histogram_freq=1)
        board.set_model(model)
        model.layers[0].logging = True
        board.on_epoch_end(0, {})
        board.on_train_end()

    with pytest.raises(AttributeError):
        run("stock")
    safesummary.install()
    run("ours")
    assert steps_of(tmp_path / "ours", "/histogram") == [0] * 4
    (line,) = said()
    assert "'TensorBoard._log_weights'" in line and safesummary.status().dropped == {"callback": 1}


def test_stop_after_still_ends_fit(keras, log):
    safesummary.install(stop_after=2)
    model = model_of(keras, keras.layers.Lambda(lambda x: x * np.nan))
    with pytest.raises(safesummary.Diverged):
        fit(model, keras.callbacks.TensorBoard(log.path), epochs=5)


@pytest.mark.usefixtures("counts_batches")
def test_a_summary_in_a_layer_follows_the_batches_of_every_fit(keras, tmp_path):
    class Probe(keras.layers.Layer):
        def call(self, x):
            tf.summary.scalar("probe", tf.reduce_sum(x))
            return x

    safesummary.install()
    model = model_of(keras, Probe())
    first = int(keras.__version__.startswith("3"))  # Keras 2 counts from 0
    for period in (2, 1):
        board = keras.callbacks.TensorBoard(str(tmp_path / str(period)), update_freq=period)
        fit(model, board, batches=5, validation_data=(np.ones([2, 2]), np.ones(2)))
        due = [step for step in range(first, first + 5) if step % period == 0]
        assert steps_of(tmp_path / str(period) / "train", "probe") == due
        assert steps_of(tmp_path / str(period) / "validation", "probe") == due[: 2 // period]
        assert Log(tmp_path / str(period) / "train").steps("epoch_loss") == [0]


@pytest.mark.usefixtures("counts_batches")
@pytest.mark.parametrize("wanted", [True, False])
def test_update_freq_does_not_mute_a_callback_that_has_its_own_writer(wanted, keras, tmp_path, log):
    safesummary.install()
    writer = tf.summary.create_file_writer(log.path)

    def probe(tag, step):
        with writer.as_default():
            tf.summary.scalar(tag, 1.0, step)

    own = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: probe("batch", batch),
        on_epoch_end=lambda epoch, _: probe("epoch", epoch),
    )
    own.on_test_batch_end = lambda batch, logs=None: probe("test", batch)
    board = keras.callbacks.TensorBoard(str(tmp_path / "board"), update_freq=3)
    with tf.summary.record_if(wanted):
        fit(model_of(keras), board, own, validation_data=(np.ones([2, 2]), np.ones(2)))
    writer.close()
    found = [log.steps(tag) for tag in ("batch", "epoch", "test")]
    assert found == ([[0, 1, 2, 3], [0], [0, 1]] if wanted else [[], [], []])
    logs_batches = not keras.__version__.startswith("2.10")
    assert len(Log(tmp_path / "board").steps("batch_loss")) == logs_batches


def test_weights_of_one_name_get_a_tag_each(keras, log, stock_log):
    class Twins(keras.layers.Layer):
        def build(self, shape):
            self.pair = [self.add_weight(name="w", shape=[size]) for size in (2, 3)]

        def call(self, x):
            return x

    model = model_of(keras, Twins())

    def run(path):
        board = keras.callbacks.TensorBoard(path, histogram_freq=1, write_graph=False)
        board.set_model(model)
        board.on_epoch_end(0, {})
        board.on_train_end()

    run(stock_log.path)
    (shared,) = (tag for tag in stock_log.tags() if stock_log.steps(tag) == [0, 0])
    safesummary.install()
    run(log.path)
    own = {tag for tag in log.tags() if not tag.startswith("nonfinite/")}
    assert own == {*stock_log.tags(), f"same_name_2/{shared}"}
    assert [log[tag][0][:, 2].sum() for tag in (shared, f"same_name_2/{shared}")] == [2, 3]


MISUSES = {
    "export with no trace": (lambda s: s.trace_export("t", step=0), "Must enable trace"),
    "export with no step": (lambda s: (s.trace_on(), s.trace_export("t")), "step"),
    "a graph that is none": (lambda s: s.graph(3), "tf.Graph"),
}


@pytest.mark.lenient
@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("case", MISUSES)
def test_tracing_says_what_stock_raises(case, installed, log, said):
    misuse, words = MISUSES[case]
    with safesummary.create_file_writer(log.path).as_default():
        with pytest.raises(ValueError, match=words):
            misuse(tf.summary)
        tf.summary.trace_off()
        if installed:
            safesummary.install()
        assert not np.any(misuse(tf.summary if installed else safesummary))
    (line,) = said()
    assert words in line and line.endswith("; skipped it.")
    assert summary_ops_v2._current_trace_context is None


def test_a_trace_and_a_graph_are_written(log):
    double = tf.function(lambda x: 2 * x)
    with safesummary.create_file_writer(log.path).as_default():
        safesummary.trace_on()
        double(tf.ones(1))
        safesummary.trace_export("trace", step=3)
        assert safesummary.graph(double.get_concrete_function(tf.ones(1)).graph)
    assert log.steps("trace") == [3]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_keras_on_jax_is_covered(tmp_path, log):
    source = """
        import sys
        import keras, numpy as np

        def spoil(epoch, logs):
            if epoch == 2:
                model.layers[0].kernel.assign(np.array([[1], [np.nan]]))

        assert keras.backend.backend() == "jax"
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=spoil),
            keras.callbacks.TensorBoard(sys.argv[1], histogram_freq=1),
            keras.callbacks.ModelCheckpoint(sys.argv[1] + "/model.keras"),
        ]
        model.fit(np.ones([4, 2]), np.ones(4), epochs=4, callbacks=callbacks, verbose=0)
    """
    process = succeeded(command("run", script(tmp_path, source), log.path, KERAS_BACKEND="jax"))
    (kernel,) = (tag for tag in log.tags() if "kernel" in tag and "nonfinite" not in tag)
    assert log.fractions(kernel) == {0: 0, 1: 0, 2: 0.5, 3: 1}
    assert log[kernel][2][:, 2].sum() == 1 and log.fractions("epoch_loss")[3] == 1
    assert "kept the last finite checkpoint" in process.stderr


@pytest.mark.tf2
def test_a_message_starts_its_own_line_and_counts_epochs_as_the_progress_bar_does(log, monkeypatch):
    terminal = io.StringIO()
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, terminal)
    safesummary.install(watch=True)
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    x = np.float32([1, 1, 1, np.nan, 1])
    board = tf.keras.callbacks.TensorBoard(log.path, write_graph=False)
    model.fit(x, x, batch_size=1, shuffle=False, verbose=1, callbacks=[board])
    lines = [line for line in terminal.getvalue().split("\n") if "safesummary:" in line]
    assert len(lines) > 1 and all(line.startswith("safesummary:") for line in lines)
    assert any("'epoch_loss' is not finite at epoch 1 in" in line for line in lines)
