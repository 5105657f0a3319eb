"""`install()`: each route to a summary, and undoing it."""

import functools
import importlib
import importlib.util
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import IS_V1, NAN, parse, python, record, run_v1, succeeded, v1
from tensorflow.python.ops import gen_logging_ops, summary_ops_v2

import safesummary
import safesummary.v1
from safesummary._patches import install as _install
from safesummary._patches import routes as _routes

DIRTY = np.float32([1, NAN])
v1_histogram = v1.summary.histogram
v2_histogram = None if IS_V1 else tf.summary.histogram


def module(name):
    if not importlib.util.find_spec(name.split(".")[0]):
        pytest.skip(f"no {name}")
    return importlib.import_module(name)


V1_ROUTES = {
    "tf.compat.v1": lambda x: v1.summary.histogram("h", x),
    "a name bound before": lambda x: v1_histogram("h", x),
    "the op": lambda x: gen_logging_ops.histogram_summary("h", x),
    "slim": lambda x: module("tf_slim.summaries").add_histogram_summary(x, "h"),
}
V2_ROUTES = {
    "tf.summary": lambda: tf.summary.histogram,
    "tf.compat.v2": lambda: tf.compat.v2.summary.histogram,
    "tensorflow.summary": lambda: module("tensorflow.summary").histogram,
    "tensorboard": lambda: module("tensorboard.summary.v2").histogram,
    "a name bound before": lambda: v2_histogram,
    "the drop-in": lambda: safesummary.histogram,
}


@pytest.mark.parametrize("route", V1_ROUTES)
def test_a_graph_route_is_safe_only_while_installed(route, said):
    with safesummary.install():
        found = parse(run_v1(V1_ROUTES[route], DIRTY))
    assert found["h"].num == 1 and found["nonfinite/h/fraction"] == 0.5 and len(said()) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
        run_v1(V1_ROUTES[route], DIRTY)


def test_the_v1_drop_in_and_the_patch_together_record_once():
    safesummary.install()
    serialized = run_v1(lambda x: safesummary.v1.histogram("h", x), [1.0])
    tags = [value.tag for value in v1.Summary.FromString(serialized).value]
    assert tags == ["h", "nonfinite/h/fraction"]


@pytest.mark.tf2
@pytest.mark.parametrize("autograph", [None, False, True])
@pytest.mark.parametrize("route", V2_ROUTES)
def test_a_tf2_route_records_once(route, autograph, log):
    safesummary.install()
    safesummary.install()
    histogram = V2_ROUTES[route]()

    def body(x):
        return histogram("h", x, step=0)

    body = body if autograph is None else tf.function(body, autograph=autograph)
    assert record(log, "eager", body, DIRTY, summary=tf.summary)
    assert log.steps("h") == log.steps("nonfinite/h/fraction") == [0]
    assert log["h"][0][:, 2].sum() == 1


def test_contrib_style_summaries_are_safe_in_a_session(log):
    api = tf.contrib.summary if IS_V1 else summary_ops_v2

    def run():
        with tf.Graph().as_default(), v1.Session() as session:
            writer = api.create_file_writer(log.path)
            with writer.as_default(), api.always_record_summaries():
                step = tf.constant(2, tf.int64)
                writes = [api.histogram("h", DIRTY, step=step), api.scalar("s", NAN, step=step)]
            session.run(writer.init())
            session.run(writes)
            session.run(writer.close())

    with safesummary.install():
        run()
    assert log.fractions("h") == {2: 0.5} and log.fractions("s") == {2: 1}
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
        run()


@pytest.mark.tf2
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_contrib_style_summaries_are_safe_in_tf2(mode, log):
    def body(x):
        with summary_ops_v2.always_record_summaries():
            summary_ops_v2.histogram("h", x, step=2)

    safesummary.install()
    record(log, mode, body, DIRTY, summary=tf.summary)
    assert log.fractions("h") == {2: 0.5} and log["h"][2].num == 1


def stock_graph():
    """Has a histogram at the top level and another inside a function."""
    from tensorflow.python.framework import function

    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, name="x")

        @function.Defun(tf.float32)
        def inner(x):
            return gen_logging_ops.histogram_summary("inner", x)

        parts = [v1.summary.histogram("h", x), v1.summary.scalar("s", x[0]), inner(x)]
        v1.summary.merge(parts, name="all")
        return v1.train.export_meta_graph()


@pytest.mark.parametrize("importer", ["import_meta_graph", "import_graph_def"])
@pytest.mark.slow
def test_an_imported_graph_is_safe_and_can_be_imported_again(importer, said):
    def run(meta):
        with tf.Graph().as_default(), v1.Session() as session:
            if importer == "import_meta_graph":
                v1.train.import_meta_graph(meta)
                assert parse(session.run(v1.summary.merge_all(), {"x:0": DIRTY}))["h"].num == 1
            else:
                tf.import_graph_def(meta.graph_def, name="")
            return session.run("all/all:0", {"x:0": DIRTY}), v1.train.export_meta_graph()

    meta = stock_graph()
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
        run(meta)
    safesummary.install()
    first, exported = run(meta)
    found = parse(first)
    assert found["nonfinite/h/fraction"] == found["nonfinite/inner/fraction"] == 0.5
    assert found["s"] == 1 and found["nonfinite/s/fraction"] == 0
    assert run(exported)[0] == first
    assert any("'inner' is not finite" in line for line in said())


def test_imported_contrib_style_summaries_are_safe(log):
    api = tf.contrib.summary if IS_V1 else summary_ops_v2
    with tf.Graph().as_default() as graph:
        writer = api.create_file_writer(log.path)
        with writer.as_default(), api.always_record_summaries():
            write = api.histogram("h", DIRTY, step=tf.constant(2, tf.int64))
        names = [op.name for op in (writer.init(), write, writer.close())]
    safesummary.install()
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph.as_graph_def(), name="")
        for name in names:
            session.run(name)
    assert log.fractions("h") == {2: 0.5}


def test_uninstall_restores_stock_exactly():
    def snapshot():
        found = []
        for route in _routes.ROUTES:
            if route.module in sys.modules:
                names = route.attribute.split(".")
                target = functools.reduce(
                    lambda owner, name: getattr(owner, name, None), names, sys.modules[route.module]
                )
                parts = ("__code__", "__kwdefaults__", "__defaults__")
                attributes = dict(getattr(target, "__dict__", {}))
                found.append((target, attributes, [getattr(target, p, None) for p in parts]))
        return found

    safesummary.install().uninstall()  # imports what it patches
    before = snapshot()
    safesummary.install()
    assert snapshot() != before
    safesummary.uninstall()
    safesummary.uninstall()
    assert snapshot() == before


def test_every_route_is_found_in_this_tensorflow(said):
    if not IS_V1:
        module("keras")
    safesummary.install()
    unloaded = [route.replacement for route in _install._undo if not _install._load(route)]
    assert [name for name in unloaded if not (IS_V1 and "v2" in name)] == []
    assert len(_install._undo) > 15 and said() == []


def test_a_moved_patch_point_is_named_and_the_rest_are_patched(monkeypatch, said):
    monkeypatch.delattr(
        module("tensorflow.python.framework.importer"), "_import_graph_def_internal"
    )
    safesummary.install()
    (line,) = said()
    assert line.startswith("safesummary: left imported graphs unprotected")
    assert parse(run_v1(V1_ROUTES["tf.compat.v1"], DIRTY))["h"].num == 1


def test_disabled_the_patch_calls_straight_through():
    safesummary.install(disable=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
        run_v1(V1_ROUTES["tf.compat.v1"], DIRTY)


@pytest.mark.slow
@pytest.mark.tf2
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_the_keras_callback_is_safe_even_without_tensorboard(package, log):
    if not importlib.util.find_spec(package):
        pytest.skip(f"no {package}")
    source = f"""
import sys; sys.modules["tensorboard"] = None
import safesummary; safesummary.install()
assert "tensorflow" not in sys.modules
import numpy as np, {package} as keras
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
board = keras.callbacks.TensorBoard({log.path!r}, histogram_freq=1, update_freq=1)
x = np.full([2, 2], np.nan)
model.fit(x, np.ones(2), validation_data=(x, np.ones(2)), callbacks=[board], verbose=0)
"""
    assert "dropped" not in succeeded(python("-c", source)).stderr
    assert log.fractions("epoch_loss") == {0: 1}
    assert any("kernel" in tag and tag.endswith("/nan") for tag in log.tags())


@pytest.mark.slow
@pytest.mark.lenient
def test_a_saved_model_runs_where_there_is_no_safesummary(tmp_path):
    safesummary.install()
    graph_model, tf2_model, logs = (str(tmp_path / name) for name in ("graph", "tf2", "logs"))
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None], name="x")
        summary = v1.summary.histogram("h", x)
        v1.saved_model.simple_save(session, graph_model, {"x": x}, {"summary": summary})
    source = f"""
import sys; sys.modules["safesummary"] = None
import tensorflow as tf
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    tf.compat.v1.saved_model.load(session, ["serve"], {graph_model!r})
    assert b"nonfinite/h/nan" in session.run("h:0", {{"x:0": [1, float("nan")]}})
"""
    if not IS_V1:
        model = tf.Module()
        model.writer = tf.summary.create_file_writer(logs, experimental_trackable=True)

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def serve(x):
            tf.summary.histogram("to the default writer", x, 0)
            with model.writer.as_default():
                tf.summary.histogram("h", x, 0)
            return x + 1

        model.serve = serve
        tf.saved_model.save(model, tf2_model)
        source += f"model = tf.saved_model.load({tf2_model!r}); model.serve([1, float('nan')])"
    process = succeeded(python("-c", source))
    assert process.stderr.count("safesummary: 'h' is not finite") == 2 - IS_V1


@pytest.mark.tf2
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.lenient
def test_a_function_that_has_logged_can_be_exported(jit, tmp_path, log):
    safesummary.install()
    model = tf.Module()

    @tf.function(input_signature=[tf.TensorSpec([2])], jit_compile=jit)
    def serve(x):
        tf.summary.histogram("h", x, 0)
        return x + 1

    model.serve = serve
    record(log, "eager", serve, DIRTY, summary=tf.summary)
    tf.saved_model.save(model, str(tmp_path / "model"))
    assert b"PyFunc" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert tf.saved_model.load(str(tmp_path / "model")).serve(DIRTY)[0] == 2
