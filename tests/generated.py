"""Seeded random programs that log, and the means to run one in each mode."""

import contextlib
import itertools
import os
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from support import INF, IS_V1, NAN

DTYPES = [np.float32] * 4 + [np.float16, np.float64, np.int32, np.int64, np.uint8]
DTYPES += [] if IS_V1 else [tf.bfloat16.as_numpy_dtype]
WIDTHS = [0, 1, 3, 40, 700, 700, 1 << 13, 9001, 70_000]
BLOCKS = ["if", "loop", "function", "writer", "record_if", "record_if callable"]
STEPS = ["update", "selection"]
"""An optimizer's update, and summaries of a selection whose size depends on the data."""
OUTSIDE_XLA = ["dataset loop", "loop condition"]
BATCHES = (4, 4, 3, 4)


class Summary(NamedTuple):
    kind: str
    tag: str
    buckets: object
    dtype: type
    width: int


class Block(NamedTuple):
    kind: str
    choice: int
    """Which of a call's two flags, or of the two writers, it uses."""
    body: list


class Call(NamedTuple):
    writer: int
    step: int
    flags: np.ndarray
    arrays: dict


def generate(seed, blocks=BLOCKS, kinds=("histogram", "histogram", "scalar")):
    """A program's statements, and its calls. One of them has a short batch."""
    random, summaries = np.random.RandomState(seed), []

    def pick(options):
        return options[random.randint(len(options))]

    def statement(depth):
        if blocks and depth < 2 and random.rand() < 0.35:
            body = [statement(depth + 1) for _ in range(random.randint(1, 3))]
            return Block(pick(blocks), random.randint(2), body)
        buckets = pick([None, None, None, 1, 7, 200])
        tag = f"tag{len(summaries)}"
        summaries.append(Summary(pick(kinds), tag, buckets, pick(DTYPES), pick(WIDTHS)))
        return summaries[-1]

    def array(summary, batch):
        shape = (batch, summary.width) if summary.kind == "histogram" else ()
        whole = random.rand() < 0.4  # such values sit on bucket edges
        values = np.array(random.randint(0, 61, shape) if whole else random.randn(*shape), float)
        if "float" in np.dtype(summary.dtype).name:
            # A scalar is never bad for long, so that it stays masked.
            share = pick([0, 0, 0.02, 1]) if shape or batch == min(BATCHES) else 0
            values = np.where(random.rand(*shape) < share, pick([NAN, INF, -INF]), values)
            return values.astype(summary.dtype)
        return np.abs(values).astype(summary.dtype)

    statements = [statement(0) for _ in range(random.randint(2, 7))]
    first = pick([0, 2**53 + 1])
    calls = [
        Call(
            random.randint(2),
            first + 10 * number,
            random.rand(2) < 0.6,
            {summary.tag: array(summary, batch) for summary in summaries},
        )
        for number, batch in enumerate(BATCHES)
    ]
    return statements, calls


def select(tensor):
    values = tf.reshape(tensor, [-1])
    return tf.boolean_mask(values, ~(tf.cast(values, tf.float32) > 1))


class Learner:
    """A table of which each update trains some rows. Its sums are exact, under XLA too."""

    def __init__(self):
        self.table = tf.Variable(tf.ones([4, 2]))
        self.optimizer = tf.keras.optimizers.SGD(0.125)
        # An update that changes nothing makes the optimizer's variables, in every Keras.
        self.optimizer.apply_gradients([(tf.zeros([4, 2]), self.table)])

    def update(self, step, selects):
        rows = (tf.range(3, dtype=tf.int64) + step) % 4
        with tf.GradientTape() as tape:
            looked_up = tf.gather(self.table, tf.boolean_mask(rows, rows > 0) if selects else rows)
            loss = tf.reduce_sum(tf.abs(looked_up - 0.25))
        self.optimizer.apply_gradients([(tape.gradient(loss, self.table), self.table)])


def for_each(dataset, action):
    for element in dataset:
        action(element)


def execute(statements, log, writers, step, flags, tensors, traced, update):
    """Runs the statements, with `log(summary, tensor, step)` for each summary."""

    def run(body, step, selects=False):
        for each in body:
            if isinstance(each, Summary):
                tensor = tensors[each.tag]
                log(each, select(tensor) if selects and each.kind == "histogram" else tensor, step)
            else:
                run_block(each, step)
        return step

    def run_block(block, step):
        flag, context = flags[block.choice], contextlib.nullcontext()
        if block.kind == "if":
            return tf.cond(flag, lambda: run(block.body, step), lambda: step)
        if block.kind == "loop":
            return tf.while_loop(lambda i: i < step + 2, lambda i: [run(block.body, i) + 1], [step])
        if block.kind == "update":
            update(step, block.choice)
        if block.kind == "selection":
            return run(block.body, step, selects=True)
        if block.kind == "loop condition":
            return tf.while_loop(lambda i: run(block.body, i) < step + 1, lambda i: [i + 1], [step])
        if block.kind == "dataset loop":
            loop = tf.autograph.to_graph(for_each, recursive=False) if traced else for_each
            return loop(tf.data.Dataset.range(2), lambda i: run(block.body, step + i))
        if block.kind == "function" and traced:
            return tf.function(lambda step: run(block.body, step), autograph=False)(step)
        if block.kind == "writer":
            context = writers[block.choice].as_default()
        elif block.kind.startswith("record_if"):
            context = tf.summary.record_if(flag if block.kind == "record_if" else lambda: ~flag)
        with context:
            return run(block.body, step)

    run(statements, step)


def seeds(mode, quick):
    """`quick` seeds of a mode's own, or as many times more as $PROGRAMS says."""

    start = 1000 * sum(mode.encode())
    return itertools.product([mode], range(start, start + quick * int(os.getenv("PROGRAMS", 1))))
