"""When our own machinery breaks, training goes on and the user is told."""

import ast
import json
import os

import pytest
import tensorflow as tf
from support import NAN, ROOT, in_mode, python, record, succeeded

import safesummary
from safesummary._live.traced import probe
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
    probe.works.cache_clear()
    yield
    probe.works.cache_clear()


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
