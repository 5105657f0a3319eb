"""A generated program with a fault of its own fails as on stock. `PROGRAMS=20` runs more."""

import functools
import re

import generated
import numpy as np
import pytest
import tensorflow as tf
from support import Log

import safesummary

pytestmark = pytest.mark.tf2

FAULTS = ["assert", "wrong shape", "end of the data", "first trace"]
OPTIONS = [{}, {"watch": True}, {"bad_update": "skip"}]


class Program:
    """Each call takes a batch, runs some statements, may fail, and then runs the rest."""

    def __init__(self, mode, seed, fault, logdir, logs):
        blocks = [*generated.BLOCKS, "update", "update"]
        statements, self.calls = generated.generate(seed, blocks)
        split = seed % (len(statements) + 1)
        self.parts = [*statements[:split], generated.Block("update", 0, [])], statements[split:]
        self.mode = mode
        self.fault = fault
        self.logs = logs
        self.writers = [tf.summary.create_file_writer(str(logdir / name)) for name in "ab"]
        if mode == "xla" and not logs:  # stock cannot compile `as_default()` either
            self.writers = [tf.summary.create_noop_writer()] * 2
        self.learner = generated.Learner()
        self.finished = tf.Variable(0, dtype=tf.int64)
        self.traces = 0
        rows = {"wrong shape": 11, "end of the data": 8}.get(fault, 16)
        more = tf.data.Dataset.range(0 if fault == "end of the data" else 40, 0, -1).batch(4)
        self.batches = iter(tf.data.Dataset.range(rows).batch(4).concatenate(more))

    def log(self, summary, tensor, step):
        if self.logs:
            getattr(tf.summary, summary.kind)(summary.tag, tensor, step)

    def step(self, batch, step, flags, tensors):
        self.traces += 1
        run = functools.partial(
            generated.execute, log=self.log, writers=self.writers, flags=flags, tensors=tensors
        )
        run = functools.partial(run, traced=self.mode != "eager", update=self.learner.update)
        step += 0 * tf.reduce_sum(batch)
        run(self.parts[0], step=step)
        with tf.control_dependencies([self.learner.table.read_value()]):
            step += 0 * tf.reduce_sum(self.check(tf.identity(batch)))
        run(self.parts[1], step=step)
        self.finished.assign_add(step % 10 + 1)

    def check(self, batch):
        if self.fault == "first trace" and self.traces == 1:
            raise ValueError("the input must have 3 columns")
        if self.fault == "assert":
            with tf.control_dependencies([tf.Assert(batch[0] != 4, ["a bad batch"], name="own")]):
                return tf.identity(batch)
        return tf.reshape(batch, [2, 2], name="own")

    def run(self):
        """For each call, its error and what it has left behind; and then the next batch."""
        step = self.step
        if self.mode == "xla":
            step = tf.function(step, jit_compile=True, autograph=False)

        def train(*arguments):
            step(next(self.batches), *arguments)

        if self.mode != "eager":
            train = tf.function(train, autograph=False)
        outcomes = []
        for call in self.calls:
            arguments = np.int64(call.step // 10 * 10), call.flags, call.arrays
            error = None
            with self.writers[call.writer].as_default():
                try:
                    train(*tf.nest.map_structure(tf.constant, arguments))
                except Exception as caught:
                    error = type(caught), gist(caught)
            state = self.learner.table.numpy().tolist(), int(self.finished), self.traces
            outcomes.append((error, state))
        return outcomes, [batch.numpy().tolist() for batch in self.batches][:1]


def gist(error):
    """Its message, without the stack and the numbered names that TensorFlow adds."""
    lines = [line for line in str(error).splitlines() if line.strip() and line[0] not in " \t"]
    text = "\n".join(line for line in lines if not line.startswith("File "))
    return re.sub(r"_\d+|\[+\{\{node.*", "", text)


def records_of(logdir, calls, outcomes, ending):
    """The steps and the tags with this `ending`, from the calls that did not fail."""
    passed = {call.step // 10 for call, (error, _) in zip(calls, outcomes) if not error}
    records = [each for name in "ab" for each in Log(logdir / name).values()]
    tags = [(step, value.tag) for step, value in records if step // 10 in passed]
    matches = [(step, re.search(rf"(tag\d+){ending}$", tag)) for step, tag in tags]
    return [(step, match[1]) for step, match in matches if match]


def cases():
    for mode in ("eager", "function", "xla"):
        for number, (_, seed) in enumerate(generated.seeds(mode, len(FAULTS))):
            is_quick = (mode, number) in [("eager", 0), ("function", 3), ("xla", 1)]
            options = OPTIONS[(number + len(mode)) % len(OPTIONS)]
            fault = FAULTS[number % len(FAULTS)]
            marks = [] if is_quick else pytest.mark.slow
            yield pytest.param(mode, fault, options, seed, marks=marks)


@pytest.mark.parametrize("mode, fault, options, seed", list(cases()))
def test_a_program_fails_as_on_stock_after_the_same_effects(mode, fault, options, seed, tmp_path):
    expected = Program(mode, seed, fault, tmp_path / "stock", logs=False).run()
    with safesummary.install(**options):
        program = Program(mode, seed, fault, tmp_path / "ours", logs=True)
        found = program.run()
        for writer in program.writers if mode == "xla" else ():  # there `as_default()` cannot flush
            writer.flush()
    assert found == expected
    outcomes = found[0]
    assert any(error for error, _ in outcomes) or (mode, fault) == ("xla", "assert")

    healthy = Program("eager", seed, None, tmp_path / "healthy", logs=True)
    healthy.log = lambda summary, _, step: tf.summary.scalar(summary.tag, 1.0, step)
    healthy.run()
    ours = records_of(tmp_path / "ours", program.calls, outcomes, "/fraction")
    assert ours == records_of(tmp_path / "healthy", program.calls, outcomes, "")
