"""Whole random programs against stock. `PROGRAMS=20` runs twenty times as many."""

import concurrent.futures
import contextlib
import functools
import re

import generated
import numpy as np
import pytest
import tensorflow as tf
from support import TF2_MODES, Log, finite_part, kinds_in, parse, quick_if, v1
from tensorflow.python.ops import summary_ops_v2

import safesummary
import safesummary.v1

KINDS = ("nan", "posinf", "neginf")


def write(api, summary, tensor, step):
    if summary.kind == "histogram":
        api.histogram(summary.tag, tensor, step, summary.buckets)
    else:
        api.scalar(summary.tag, tensor, step)


def write_by_the_manual(streaks, summary, tensor, step):
    """What we promise, said with stock's functions. A scalar's streak starts once it is finite."""
    if not tf.summary.should_record_summaries():
        return
    array = np.asarray(tensor.numpy())
    finite, counts = finite_part(array), kinds_in(array)
    series = summary_ops_v2._summary_state.writer, summary.tag
    if summary.kind == "scalar" and (finite.size or series in streaks):
        streaks[series] = 0 if finite.size else streaks[series] + 1
    if finite.size or not array.size or streaks.get(series) == 3:
        write(tf.summary, summary, finite if array.ndim else array, step)
    tf.summary.scalar(f"nonfinite/{summary.tag}/fraction", sum(counts) / max(array.size, 1), step)
    for kind, count in zip(KINDS, counts) if any(counts) else ():
        tf.summary.scalar(f"nonfinite/{summary.tag}/{kind}", count, step)


def run(mode, program, api, log, directory):
    """For each of two writers, its records in the order of the file; and the trained weights."""
    learner = generated.Learner()
    statements, calls = program
    logs = [Log(directory / name) for name in ("train", "validation")]
    writers = [api.create_file_writer(each.path) for each in logs]

    def body(step, flags, tensors):
        generated.execute(
            statements, log, writers, step, flags, tensors, mode != "eager", learner.update
        )

    if mode == "unknown shape":
        specs = {tag: tf.TensorSpec(None, x.dtype) for tag, x in calls[0].arrays.items()}
        signature = [tf.TensorSpec([], tf.int64), tf.TensorSpec([2], tf.bool), specs]
        body = tf.function(body, signature, autograph=False)
    elif mode != "eager":
        body = tf.function(body, jit_compile=mode == "xla", autograph=False)
    for call in calls:
        arguments = np.int64(call.step), call.flags, call.arrays
        with writers[call.writer].as_default():
            body(*tf.nest.map_structure(tf.constant, arguments))
    for writer in writers:
        writer.flush()
    found = [[x for x in each.values() if "watch/" not in x[1].tag] for each in logs]
    for _, value in found[0] + found[1]:  # control flow in a graph has name scopes
        value.tag = re.sub(r"(cond|while)(_\d+)?/", "", value.tag)
    return found, learner.table.numpy().tolist()


def is_quick(mode, seed):
    """The first seed of each mode. Other tests cover unknown shapes, which are slow to trace."""
    return seed % 1000 == 0 and "unknown" not in mode


@quick_if(is_quick)
@pytest.mark.tf2
@pytest.mark.parametrize(
    "mode, seed",
    [
        *generated.seeds("eager", 6),
        *generated.seeds("function", 4),
        *generated.seeds("unknown shape", 2),
        *generated.seeds("xla", 3),
    ],
)
def test_a_tf2_program_writes_stocks_records_in_the_order_of_its_calls(mode, seed, tmp_path):
    compare_with_stock(mode, seed, tmp_path)


@pytest.mark.slow
@pytest.mark.tf2
@pytest.mark.parametrize("_, seed", generated.seeds("two runs", 2))
def test_two_programs_that_run_at_once_each_write_their_own_records(_, seed, tmp_path):
    modes = ["xla", ["xla", "function", "eager"][seed % 3]]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(compare_with_stock, modes, [seed, seed + 500], [tmp_path / x for x in "ab"]))


@pytest.mark.slow
@pytest.mark.tf2
@pytest.mark.parametrize("mode, seed", [x for each in TF2_MODES for x in generated.seeds(each, 1)])
def test_a_watched_program_whose_shapes_depend_on_its_data_writes_stocks_records(
    mode, seed, tmp_path, said
):
    watching = functools.partial(safesummary.install, watch=True)
    compare_with_stock(mode, seed + 500, tmp_path, 3 * generated.STEPS, watching)
    assert not [line for line in said() if "watch" in line.replace("test_a_watched", "")]


def compare_with_stock(mode, seed, directory, more_blocks=(), setting=contextlib.nullcontext):
    blocks = [*generated.BLOCKS, *more_blocks] + ([] if mode == "xla" else generated.OUTSIDE_XLA)
    program = generated.generate(seed, blocks)
    if more_blocks:
        program[0].append(generated.Block("update", seed % 2, []))
    with setting():
        ours, weights = run(
            mode, program, safesummary, lambda *x: write(safesummary, *x), directory / "ours"
        )
    by_the_manual = functools.partial(write_by_the_manual, {})
    stock, stock_weights = run("eager", program, tf.summary, by_the_manual, directory / "stock")
    if more_blocks and mode == "xla":  # where stock 2.15 also trains the padding of a selection
        _, stock_weights = run(mode, program, safesummary, lambda *_: None, directory / "unwatched")
    assert weights == stock_weights
    for found, expected in zip(ours, stock):
        assert [(s, v.tag) for s, v in found] == [(s, v.tag) for s, v in expected]
        assert found == expected


def run_session(api, statements, feeds, known_shapes):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {}
        for summary in statements:
            first = feeds[0][summary.tag]
            inputs[summary.tag] = v1.placeholder(first.dtype, first.shape if known_shapes else None)
            getattr(api, summary.kind)(summary.tag, inputs[summary.tag])
        merged = api.merge_all()
        return [parse(session.run(merged, {inputs[t]: x for t, x in f.items()})) for f in feeds]


@quick_if(is_quick)
@pytest.mark.parametrize(
    "mode, seed", [*generated.seeds("session", 6), *generated.seeds("session, unknown shape", 3)]
)
def test_a_session_program_returns_stocks_summaries(mode, seed):
    statements, calls = generated.generate(seed, blocks=())
    feeds = [call.arrays for call in calls[: 2 if mode == "session" else None]]
    masked = [
        {tag: (finite_part(x) if x.ndim else x).astype(np.float64) for tag, x in feed.items()}
        for feed in feeds
    ]
    ours = run_session(safesummary.v1, statements, feeds, mode == "session")
    for feed, found, stock in zip(feeds, ours, run_session(v1.summary, statements, masked, False)):
        for tag, array in feed.items():
            assert [found.get(f"nonfinite/{tag}/{kind}", 0) for kind in KINDS] == kinds_in(array)
            if not array.ndim:
                np.testing.assert_equal(found[tag], stock[tag])
            elif array.size and not stock[tag].num:
                assert tag not in found
            else:
                for field in ("sum", "sum_squares"):
                    assert getattr(found[tag], field) == pytest.approx(getattr(stock[tag], field))
                    found[tag].ClearField(field), stock[tag].ClearField(field)
                assert found[tag] == stock[tag]
