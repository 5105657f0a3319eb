"""What watch keeps alive, and that training has the memory first."""

import gc
import queue
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from watching import (
    ONES,
    WRAPS,
    every_way,
    finding,
    holds,
    keras,
    root,
    stepper,
    tf2,
    two_ways,
    watched,
    xla,
)

import safesummary
from safesummary._live import pausing
from safesummary._tf.training import single_ops, variables
from safesummary._watch.output import logs
from safesummary._watch.replay import graph, recording

pytestmark = watched


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_a_dropped_function_is_freed_though_its_optimizer_lives(wrap):
    if not hasattr(tf.keras, "ops"):
        pytest.skip("the optimizers of Keras 2 themselves keep a graph alive")
    optimizer = tf.keras.optimizers.SGD()
    step = stepper(tf.square, wrap, optimizer)
    step(ONES)
    graph = weakref.ref(step.get_concrete_function(ONES).graph)
    del step
    stepper(tf.square)(ONES)  # the function that was called last is still known
    safesummary.status()
    gc.collect(), gc.collect()
    assert graph() is None


@tf2
def test_an_eager_tape_keeps_neither_its_target_nor_its_activations():
    weight = tf.Variable(ONES)
    with tf.GradientTape() as tape:
        hidden = weight + 1
        target = hidden + 1
    tape.gradient(target, weight)
    references = weakref.ref(hidden), weakref.ref(target)
    del hidden, target
    assert [each() for each in references] == [None, None]


@tf2
def test_an_open_tape_keeps_only_so_many_bytes_of_its_inputs(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 1 << 20)
    weight = tf.Variable(1.0)
    inputs = []
    with tf.GradientTape() as tape:
        for _ in range(9):
            batch = tf.constant(np.zeros(1 << 16, "f"))
            inputs.append(weakref.ref(batch))
            mean = tf.reduce_mean(batch)
        loss = root(weight * mean)
    assert not any(reference() is not None for reference in inputs[:-1])
    keras.optimizers.SGD().apply_gradients([(tape.gradient(loss, weight), weight)])
    holds("The step could not be run again: its inputs and random draws take over 1 MB.")


@tf2
def test_inputs_that_the_program_keeps_do_not_count_toward_a_tapes_limit(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 1 << 10)
    tables = [tf.zeros([1 << 12, 2]) for _ in range(3)]
    stepper(lambda h: root(h * sum(table[0] for table in tables)), WRAPS["eager"])(ONES)
    assert finding().culprit == "Sqrt"


@tf2
def test_one_large_batch_does_not_count_toward_a_tapes_limit(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 1 << 10)
    stepper(root, WRAPS["eager"])(tf.zeros([1 << 12, 2]))
    assert finding().culprit == "Sqrt"


@tf2
@two_ways
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_large_table_is_read_in_the_way_that_the_program_reads_it(is_sparse, wrap):
    """Either way is free if the program uses only that. Together they copy it at each lookup."""
    table = tf.Variable(tf.ones([1 << 18, 2]))
    optimizer = keras.optimizers.Adam()
    optimizer.build([table]) if hasattr(optimizer, "build") else None
    seen = []

    def note(kind, *_, **__):
        seen.append(tf.compat.as_str(kind))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table if is_sparse else table.read_value(), [1]))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        # Our own ops are hidden from callbacks, so this is the same read once more.
        op_callbacks.add_op_callback(note)
        variables.read_rows(table, tf.constant([1]))
        op_callbacks.remove_op_callback(note)

    wrap(step)()
    assert ("ResourceGather" in seen) == is_sparse


@tf2
@pytest.mark.parametrize("wrap", [tf.function, xla])
def test_no_step_runs_while_a_replay_does(wrap, monkeypatch):
    run_plan = graph.Replay.run_plan
    steps = tf.Variable(0)
    during = []

    def slowly(*args):
        during.append(int(steps))
        time.sleep(0.3)
        during.append(int(steps))
        return run_plan(*args)

    def loss_of(h):
        steps.assign_add(1)
        return root(h)

    monkeypatch.setattr(graph.Replay, "run_plan", slowly)
    step = stepper(loss_of, wrap)
    while len(during) < 2:
        step(0 * ONES)
    assert during[0] == during[1] and finding().culprit == "Sqrt"


@tf2
def test_a_program_that_does_not_come_back_still_gets_its_finding(monkeypatch):
    monkeypatch.setattr(pausing, "PATIENCE_SECONDS", 600)
    said = queue.Queue()
    monkeypatch.setattr(logs, "say", said.put)
    stepper(root)(0 * ONES)
    assert "the gradient of sqrt at 0 is infinite" in said.get(timeout=60)


@tf2
@every_way
def test_a_replay_that_runs_out_of_memory_gives_way_at_once(wrap, monkeypatch):
    tried = []

    def exhausted(kind, *_):
        tried.append(kind)
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    monkeypatch.setattr(single_ops, "run", exhausted)
    stepper(root, wrap)(0 * ONES)
    holds("The step could not be run again: there was not enough memory.")
    assert len(tried) == 1
