"""Trains once for each private name of TensorFlow or Keras that the package uses, without it.

TensorFlow needs its own names, so each is misspelt on our side as the package is imported. Each run
is a fork of this process, which has imported TensorFlow but not started it. It prints the runs that
crashed, or that differed from the intact package and said nothing.
"""

import ast
import contextlib
import functools
import glob
import importlib.machinery
import io
import json
import os
import pathlib
import sys
import tempfile
import traceback

import numpy as np
import tensorflow as tf
from tensorflow import keras

PACKAGE = pathlib.Path(__file__).parents[2] / "safesummary"
NAN = float("nan")
TIMED = ("!nonfinite/tags", "watch/record")
v1 = tf.compat.v1


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", "_safesummary"))


class Misspeller(ast.NodeTransformer):
    """Spoils one name. With none to spoil, it makes each use of a name note that it was reached."""

    def __init__(self, spoilt):
        self.spoilt, self.modules = spoilt, set()

    def spell(self, name):
        return name + "_moved" if name == self.spoilt else name

    def note(self, name, node):
        if self.spoilt:
            return node
        return ast.Call(ast.Name("reach", ast.Load()), [ast.Constant(name), node], [])

    def visit_ImportFrom(self, node):
        if not (node.module or "").startswith(("tensorflow.python", "tensorflow.core")):
            return node
        for alias in node.names:
            alias.asname = alias.asname or alias.name
            self.modules.add(alias.asname)
            reached.add("import " + alias.name)
            alias.name += "_moved" * (self.spoilt == "import " + alias.name)
        return node

    def visit_Attribute(self, node):
        owner = getattr(node.value, "id", None)
        self.generic_visit(node)
        is_pythons = node.attr in ("_replace", "_fields", "_asdict", "_make", "_getframe")
        if owner in self.modules or (is_private(node.attr) and owner != "self" and not is_pythons):
            node.value, node.attr = self.note(node.attr, node.value), self.spell(node.attr)
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "id", None) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name):
                node.args[:2] = self.note(name, node.args[0]), ast.Constant(self.spell(name))
        return node


reached = set()


def import_package(spoilt):
    loader, get_code = (
        importlib.machinery.SourceFileLoader,
        importlib.machinery.SourceFileLoader.get_code,
    )

    def rewritten(self, name):
        if not name.startswith("safesummary._tf."):
            return get_code(self, name)
        tree = Misspeller(spoilt).visit(ast.parse(self.get_data(self.path)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")

    loader.get_code = rewritten
    sys.modules["builtins"].reach = lambda name, value: (reached.add(name), value)[1]
    return importlib.import_module("safesummary")


# Each program gives its weights. They are ordered by what they cost.


def eager(summary, logs):
    with summary.create_file_writer(logs).as_default():
        summary.histogram("h", [1.0, 2.0], 0), summary.scalar("s", 1.0, 0)
        summary.scalar("misused", 1.0, tf.constant(0, tf.int64)), summary.flush()
    return []


def function(summary, logs, jit=False):
    weight, writer = tf.Variable([1.0, 2.0]), summary.create_file_writer(logs)
    inner = tf.function(lambda step: summary.scalar("inner", weight[0], step), autograph=False)

    def step(number):
        with summary.record_if(number >= 0):
            summary.histogram("h", weight, number)
        tf.while_loop(lambda i: i < 1, lambda i: [(inner(number), i + 1)[1]], [0])
        tf.debugging.check_numerics(weight.assign_add([1.0, 1.0]), "weight")

    step = tf.function(step, jit_compile=jit, autograph=False)
    with writer.as_default():
        step(tf.constant(0, tf.int64))
    return weight.numpy().tolist()


def session(summary, logs):
    summary.install(watch=True)
    with tf.Graph().as_default(), v1.Session() as running:
        x, weight = v1.placeholder(tf.float32, [None]), v1.get_variable("w", initializer=[1.0])
        loss = tf.reduce_sum(tf.sqrt(x * weight))
        v1.summary.histogram("h", weight), v1.summary.scalar("loss", loss)
        train = v1.train.GradientDescentOptimizer(0.5).minimize(loss)
        merged, saver = v1.summary.merge_all(), v1.train.Saver()
        running.run(weight.initializer)
        with v1.summary.FileWriter(logs) as writer:
            for step, value in enumerate([1.0, 0.0]):
                writer.add_summary(running.run(merged, {x: [value]}), step)
                running.run(train, {x: [value]})
                saver.save(running, logs + "/model", step, write_meta_graph=False)
        return [str(running.run(weight))]


def fit(summary, logs):
    summary.install(watch=True)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1.0)), logs, 1)
    callbacks = [
        keras.callbacks.TensorBoard(logs, update_freq=1, histogram_freq=1, write_graph=False),
        keras.callbacks.ModelCheckpoint(logs + "/m.weights.h5", save_weights_only=True),
    ]
    x = np.float32([[1], [2]])
    model.fit(x, 2 * x, batch_size=1, shuffle=False, verbose=0, callbacks=callbacks)
    trained = model.get_weights()[0].tolist()
    manager.save()
    model.fit(x * NAN, x, batch_size=1, verbose=0, callbacks=callbacks)
    return trained


def xla(summary, logs):
    summary.install()  # without it, stock's summaries could not stand in for ours under XLA
    return function(summary, logs, jit=True)


def skip(summary, logs):
    """Meets a bad batch eagerly, in a function and in a Session."""
    summary.install(bad_update="skip")
    found = []
    for wrap in (lambda step: step, tf.function):
        weight, mean, noise = tf.Variable(1.0), tf.Variable(0.0), tf.random.Generator.from_seed(1)
        optimizer = keras.optimizers.SGD(0.5)

        def step(x, weight=weight, mean=mean, noise=noise, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = weight * mean.assign_add(x) * noise.normal([])
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        with contextlib.suppress(summary.Diverged):
            list(map(wrap(step), tf.constant([1.0, NAN, 2.0])))
        found += [weight.numpy(), mean.numpy()]
    with tf.Graph().as_default(), v1.Session() as running:
        x, weight = v1.placeholder(tf.float32, []), v1.get_variable("w", initializer=1.0)
        train = v1.train.GradientDescentOptimizer(0.5).minimize(x * weight)
        running.run(weight.initializer)
        with contextlib.suppress(summary.Diverged):
            for value in (1.0, NAN, 2.0):
                running.run(train, {x: value})
        return list(map(str, [*found, running.run(weight)]))


PROGRAMS = [eager, function, session, skip, xla, fit]


def run(program, spoilt):
    """What came of `program`, in a process of its own."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(writing)
        with os.fdopen(reading) as pipe:
            result = pipe.read()
        os.wait()
        return json.loads(result or '{"crash": "the process died"}')
    said, result = io.StringIO(), {}
    try:
        with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stderr(said):
            summary = import_package(spoilt)
            result["weights"] = program(summary, logs)
            result["findings"] = [each.text for each in summary.status().findings]
            paths = sorted(glob.glob(logs + "/**/*tfevents*", recursive=True))
            events = (event for path in paths for event in v1.train.summary_iterator(path))
            tags = (value.tag for event in events for value in event.summary.value)
            result["tags"] = sorted(tag for tag in tags if tag not in TIMED)
            result["kept"] = (
                sorted(os.listdir(logs + "/last_finite"))
                if os.path.isdir(logs + "/last_finite")
                else []
            )
    except Exception:
        result["crash"] = traceback.format_exc()[-900:]
    lines = said.getvalue().replace(logs, "").splitlines()
    result.update(
        reached=sorted(reached), said=[x for x in lines if "safesummary: " in x or "could not" in x]
    )
    with os.fdopen(writing, "w") as pipe:
        json.dump(result, pipe)
    os._exit(0)


@functools.lru_cache(None)
def intact(program):
    result = run(program, None)
    assert "crash" not in result, result["crash"]
    return result


def fault(program, name):
    found, expected = run(program, name), intact(program)
    if "crash" in found:
        return found["crash"]
    is_told = set(found["said"]) - set(expected["said"])
    if found["weights"] != expected["weights"]:
        # Without some names a step cannot be skipped, but then not every skip is called clean.
        is_honest = program is skip and is_told and found["findings"] != expected["findings"]
        return None if is_honest else "the weights differ"
    differs = [
        (found[x], expected[x]) for x in ("tags", "findings", "kept") if found[x] != expected[x]
    ]
    return f"nothing was said, but these differ: {differs}" if differs and not is_told else None


if __name__ == "__main__":
    most_programs, part, parts = map(int, sys.argv[1:4])
    names = sys.argv[4:] or sorted({x for each in PROGRAMS for x in intact(each)["reached"]})
    for name in names[part::parts]:
        reaching = [each for each in PROGRAMS if name in intact(each)["reached"]]
        for program in reaching[:most_programs]:
            print(json.dumps([name, program.__name__, fault(program, name)]), flush=True)
