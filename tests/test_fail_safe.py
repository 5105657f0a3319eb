"""When our own machinery breaks, training goes on and the user is told."""

import ast
import json
import os

import numpy as np
import pytest
import tensorflow as tf
from support import NAN, ROOT, in_mode, python, record, succeeded

import safesummary
from safesummary._live.traced import compiled, probe
from safesummary._tf import calls

pytestmark = [pytest.mark.lenient, pytest.mark.swallows]
tf2 = pytest.mark.tf2


@pytest.mark.skipif(
    not hasattr(tf.keras, "ops"), reason="the newest TensorFlow is the next to move"
)
@pytest.mark.parametrize("half", [0, 1])
def test_training_goes_on_without_any_one_private_name_and_the_user_is_told(half):
    """Each name is taken from the cheapest program that reaches it; with PROGRAMS=5, from all."""
    program = ROOT / "tests" / "programs" / "without_private_names.py"
    output = succeeded(python(program, os.getenv("PROGRAMS", 1), half, 2)).stdout
    runs = [json.loads(line) for line in output.splitlines()]
    assert len(runs) > 40 and [run for run in runs if run[2]] == []


def test_private_names_of_tensorflow_stay_in_one_folder():
    own = {"_replace", "_asdict", "_fields", "_field_defaults", "_getframe", "_is_owned"}
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8"))
        for path in ROOT.glob("safesummary/_*/**/*.py")
        if path.parent.name != "_tf"
    }
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    for _, node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            is_on_self = getattr(getattr(node, "value", None), "id", None) == "self"
            own.add(node.attr if is_on_self and hasattr(node, "attr") else getattr(node, "id", ""))
    used = {(name, node.attr) for name, node in nodes if isinstance(node, ast.Attribute)}
    private = {x for x in used if x[1].startswith("_") and not x[1].startswith(("__", "_safes"))}
    assert {pair for pair in private if pair[1] not in own} == set()
    at_top = [(name, node) for name, tree in trees.items() for node in tree.body]
    assert not [n for n, x in at_top if (getattr(x, "module", "") or "").startswith("tensorflow.")]


@pytest.fixture
def unproven():
    probe._passes.cache_clear()
    yield
    probe._passes.cache_clear()


@tf2
def test_if_nothing_can_leave_a_function_its_summaries_are_plain_ops(
    unproven, log, said, monkeypatch
):
    monkeypatch.setattr(calls, "when_traced", lambda *_: None)
    record(log, "function", lambda x: safesummary.histogram("h", x, 0), [1.0, NAN])
    assert log.fractions("h") == {0: 0.5} and log["h"][0][:, 2].sum() == 1
    assert said()[0] == (
        "safesummary: summaries cannot leave a tf.function in the usual way on TensorFlow "
        f"{tf.__version__} (a trial summary did not arrive). They are built from plain ops, which "
        "is slower and cannot be done under XLA, and `watch` does not see traced steps."
    )


@tf2
def test_a_batch_that_was_never_built_is_said_and_counted_at_each_call(log, said, monkeypatch):
    assert probe.works()
    monkeypatch.setattr(calls, "when_traced", lambda *_: None)
    function = in_mode("function", lambda: safesummary.scalar("s", 1.0, 0))
    record(log, "eager", lambda: (function(), function()))
    assert safesummary.status().dropped == {"trace": 2}
    assert said() == [
        "safesummary: 's': TensorFlow did not tell us when the trace of its function ended; "
        "skipped it."
    ]


@tf2
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_an_input_that_was_only_half_made_leaves_the_function_callable(
    mode, log, said, monkeypatch
):
    def half_made(graph, key, closure, spec):
        graph.capture_call_time_value(lambda: closure()[0], spec, key)
        raise safesummary._core.guard.Fault("trace", "it broke")

    assert probe.works()
    monkeypatch.setattr(calls, "_defer", half_made)
    assert record(log, mode, lambda x: (safesummary.scalar("s", x, 0), x + 1)[1], 1.0) == 2
    assert safesummary.status().dropped == {"trace": 1} and len(said()) == 1


@pytest.fixture
def uncompilable(monkeypatch):
    monkeypatch.setattr(compiled, "append", lambda *_: tf.raw_ops.PrintV2(input="no XLA kernel"))
    safesummary.install(watch=True)


@tf2
def test_a_step_that_only_we_keep_from_compiling_runs_once_without_us(uncompilable, log, said):
    count = tf.Variable(0)

    @tf.function(jit_compile=True)
    def step():
        tf.summary.scalar("s", 1.0, 0)
        count.assign_add(1)

    record(log, "eager", lambda: (step(), step()))
    (line,) = said()
    assert count.numpy() == 2 and safesummary.status().dropped == {"xla": 1}
    assert "the function 'step' could not be compiled with what we add to it (Invalid" in line
    assert line.endswith(
        "and now runs without that: `watch` does not see it, and its summaries are written only "
        "outside XLA."
    )


@tf2
def test_so_does_keras_fit(uncompilable, said):
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    batches = tf.data.Dataset.from_tensors((np.ones([1, 1]), np.ones([1, 1]))).repeat()
    model.fit(batches, steps_per_epoch=3, verbose=0)
    (line,) = said()
    assert model.optimizer.iterations.numpy() == 3
    takes_its_own_batch = "'one_step_on_data'" not in line  # unlike the step of a recent Keras 3
    assert line.endswith("already taken was not trained on.") == takes_its_own_batch


@tf2
def test_but_not_one_of_which_a_part_has_run(uncompilable, log):
    count = tf.Variable(0)
    inner = in_mode("xla", lambda x: tf.summary.scalar("s", x, 0))
    with pytest.raises(tf.errors.InvalidArgumentError):
        record(log, "function", lambda: inner(tf.cast(count.assign_add(1), tf.float32)))
    assert count.numpy() == 1


@tf2
def test_a_step_that_only_we_keep_from_tracing_logs_with_plain_ops(log, said):
    safesummary.install()

    def step(x):
        tf.summary.scalar("s", x, 0)
        if tf.compat.v1.get_default_graph().deferred_external_captures:
            raise LookupError("stands for a part of TensorFlow that cannot take our inputs")
        return x + 1

    assert record(log, "function", step, 1.0) == 2 and log["s"] == {0: 1}
    assert "the function 'step' could not be traced with what we add to it (Lookup" in said()[0]


@tf2
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_a_fault_of_the_programs_own_is_raised_as_it_is(mode, log, said):
    safesummary.install()

    def step(x):
        tf.summary.scalar("s", x[0], 0)
        return x + tf.ones([3]) if mode == "function" else tf.strings.as_string(x)

    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"Dimensions|AsString"):
        record(log, mode, step, [1.0, 2.0])
    assert said() == []


@tf2
def test_a_function_that_runs_eagerly_is_never_run_again(log, request):
    safesummary.install()
    tf.config.run_functions_eagerly(True)
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))
    count = tf.Variable(0)

    def step():
        count.assign_add(1)
        tf.data.Dataset.range(1).map(lambda i: (tf.summary.scalar("s", 1.0, i), i + "")[1])

    with pytest.raises(TypeError):
        record(log, "function", step)
    assert count.numpy() == 1
