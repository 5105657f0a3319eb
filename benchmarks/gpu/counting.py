"""One large histogram beside two reads of its tensor, and other ways to do its second pass.

Each way takes a matrix of finite values and ascending edges of equal distance, the first of which
no value is below. It gives the number of values at or above each edge.
"""

import functools

import numpy as np
import tensorflow as tf

import safesummary

from .. import resources, targets, timing

EDGES = 32
WIDTH = 4096
HISTOGRAM = "safesummary.histogram"
TWO_READS = "two reads"


def _ones(mask):
    return tf.cast(mask, tf.int32)


def all_edges_at_once(values, edges):
    """As the shipped kernel counts."""
    return tf.reduce_sum(tf.reduce_sum(_ones(values[:, None] >= edges[:, None]), 2), 0)


def a_sum_for_each_edge(values, edges):
    """XLA may fuse sums that read the same input into one kernel."""
    by_row = [tf.reduce_sum(_ones(values >= edge), 1) for edge in tf.unstack(edges)]
    return tf.reduce_sum(tf.stack(by_row, 1), 0)


def a_sum_for_two_edges(values, edges):
    """A row's count fits in 16 bits, so one int32 holds two."""
    by_row = []
    for lower, upper in map(tf.unstack, tf.split(edges, EDGES // 2)):
        both = tf.reduce_sum(_ones(values >= lower) + _ones(values >= upper) * 2**16, 1)
        by_row += [both % 2**16, both // 2**16]
    return tf.reduce_sum(tf.stack(by_row, 1), 0)


def _buckets(values, edges):
    """Arithmetic finds the nearest edge, and one exact comparison the side of it."""
    position = (values - edges[0]) / (edges[1] - edges[0])
    nearest = tf.minimum(tf.cast(position + 0.5, tf.int32), EDGES - 1)
    return nearest - _ones(values < tf.gather(edges, nearest))


def a_scatter_for_each_column(values, edges):
    """Atomic adds, into so many copies of the counts that they seldom contend."""
    slots = _buckets(values, edges) * WIDTH + tf.range(WIDTH)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(slots), slots, EDGES * WIDTH)
    return tf.cumsum(tf.reduce_sum(tf.reshape(counts, [EDGES, WIDTH]), 1), reverse=True)


def a_sum_for_eight_buckets(values, edges):
    """The count of 128 values fits in a byte, so one int64 holds those of eight buckets."""
    buckets = tf.cast(tf.reshape(_buckets(values, edges), [-1, 128]), tf.int64)
    unit = tf.bitwise.left_shift(np.int64(1), buckets % 8 * 8)
    shifts = np.arange(0, 64, 8)
    counts = []
    for group in range(EDGES // 8):
        words = tf.reduce_sum(unit * tf.cast(buckets // 8 == group, tf.int64), 1, keepdims=True)
        counts.append(tf.reduce_sum(tf.bitwise.right_shift(words, shifts) & 255, 0))
    return tf.cumsum(tf.concat(counts, 0), reverse=True)


WAYS = [
    all_edges_at_once,
    a_sum_for_each_edge,
    a_sum_for_two_edges,
    a_scatter_for_each_column,
    a_sum_for_eight_buckets,
]


def measure(logdir, quick, alone):
    size, calls = (4 * WIDTH, 1) if quick else (1 << 26, 20)
    values = tf.random.normal([size // WIDTH, WIDTH])
    array = values.numpy()
    edges = np.linspace(array.min(), array.max(), EDGES, dtype=np.float32)
    expected = [np.count_nonzero(array >= edge) for edge in edges]
    compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
    read = compiled(lambda x: tf.reduce_sum(x))
    writer = safesummary.create_file_writer(logdir)
    log = compiled(lambda x: safesummary.histogram("values", x, 0))
    ways = {TWO_READS: lambda: (read(values), read(values)), HISTOGRAM: lambda: log(values)}
    for way in WAYS:
        name = "second pass: " + way.__name__.replace("_", " ")
        ways[name] = functools.partial(compiled(way), values, tf.constant(edges))
        np.testing.assert_array_equal(ways[name](), expected, name)

    def repeat(way):
        for _ in range(calls):
            way()
        writer.flush()

    actions = {name: functools.partial(repeat, way) for name, way in ways.items()}
    with writer.as_default():
        for action in actions.values():
            action()
        with alone():
            times = timing.race(actions, 1 if quick else 7, resources.sync)
    for name, each in times.items():
        per_call = {key: ms / calls for key, ms in each.items()}
        yield {"case": f"{targets.label(size)} float32", "contender": name, **per_call}
