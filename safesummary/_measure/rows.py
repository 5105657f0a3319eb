"""The kernel for a GPU: the histograms of many tensors of 16- and 32-bit floats in one program.

The tensors are cut into rows of equal length. One pass finds each tensor's range. A search over a
few numbers then finds the exact float at which stock's float64 formula starts each bucket, and a
second pass counts the values at or above each of those. So an element meets only integer
comparisons: no float64, and no atomic add.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from .._tf import tf
from .._tf.types import Tensor, Values

WIDTH = 4096
MAX_BUCKETS = 128
"""The second pass compares each value with every edge, so more buckets take the scatter."""

# A float's rank is an int32 that sorts as the float does. Every NaN is given the greatest.
_INF, _NAN, _LEAST_NORMAL = 0x7F800000, 0x7FFFFFFF, 0x00800000


def fits(values: Values, buckets: object) -> bool:
    narrow = values.dtype.size <= 2 or values.dtype == tf.float32
    return narrow and isinstance(buckets, int) and buckets <= MAX_BUCKETS


def binned(tensors: Sequence[Values], buckets: int) -> Tensor:
    """`reduce.binned` for each tensor. Only a single one may have an unknown size."""
    blocks, padding = zip(*map(_cut, tensors))
    bits = tf.bitcast(tf.concat(blocks, 0), tf.int32)
    owners = np.repeat(np.arange(len(blocks)), [block.shape[0] or 1 for block in blocks])

    def per_tensor(per_row: Tensor, reduce: Callable[..., Tensor], neutral: int) -> Tensor:
        if len(blocks) == 1:
            return reduce(per_row, 0, keepdims=True)
        own = tf.equal(owners, tf.range(len(blocks), dtype=tf.int64)[:, None])[:, :, None]
        return reduce(tf.where(own, per_row, tf.cast(neutral, per_row.dtype)), 1)

    # Keys are ranks, less one if negative. XLA would store ranks that both passes used.
    keys = tf.where(bits < 0, tf.bitwise.bitwise_xor(bits, _NAN), bits)
    low = tf.reduce_min(tf.where(keys >= -_INF, keys, _INF), 1, keepdims=True)
    high = tf.reduce_max(tf.where(keys < _INF, keys, ~_INF), 1, keepdims=True)
    low, high = per_tensor(low, tf.reduce_min, _INF), per_tensor(high, tf.reduce_max, ~_INF)
    any_finite = low < _INF
    low, high = (tf.where(any_finite, tf.where(x < 0, x + 1, x), 0) for x in (low, high))

    # The least rank of: -Inf, each bucket, +Inf and NaN.
    ends = [np.array([pair] * len(blocks), np.int32) for pair in ([-_INF, 1 - _INF], [_INF, _NAN])]
    starts = tf.concat([ends[0], _inner_edges(low, high, buckets), ends[1]], 1)
    starts = starts if len(blocks) == 1 else tf.gather(starts, owners)
    reached = tf.reduce_sum(tf.cast(_ranks(bits)[:, None, :] >= starts[:, :, None], tf.int32), 2)
    reached = per_tensor(tf.cast(reached, tf.int64), tf.reduce_sum, 0)
    counts, nan = (
        reached[:, :-1] - reached[:, 1:],
        reached[:, -1:] - np.array(padding, np.int64)[:, None],
    )
    counts = tf.cast(tf.concat([counts[:, 1:-1], nan, counts[:, -1:], counts[:, :1]], 1), "float64")
    return tf.concat([_value(low), _value(high), counts], 1)


def _cut(values: Values) -> tuple[Tensor, int]:
    """Rows of float32, and the number of NaNs that fill the last."""
    size, values = values.shape.num_elements(), tf.cast(values, tf.float32)
    if size is None:
        return (values if _is_cut(values) else tf.reshape(values, [1, -1])), 0
    vector = tf.reshape(values, [-1])
    padding = -size % WIDTH if size else WIDTH
    if padding:
        vector = tf.pad(vector, [[0, padding]], constant_values=np.float32("nan"))
    return tf.reshape(vector, [(size + padding) // WIDTH, WIDTH]), padding


def _is_cut(values: Values) -> bool:
    return values.shape.rank == 2 and values.shape[1] == WIDTH


def _ranks(bits: Tensor) -> Tensor:
    size = tf.bitwise.bitwise_and(bits, _NAN)
    return tf.where(size > _INF, _NAN, tf.where(bits < 0, -size, size))


def _value(ranks: Tensor) -> Tensor:
    """As float64, with denormals flushed to zero as on the host, where stock runs."""
    size = tf.bitcast(tf.where(tf.abs(ranks) < _LEAST_NORMAL, 0, tf.abs(ranks)), tf.float32)
    return tf.cast(tf.where(ranks <= -_LEAST_NORMAL, -size, size), tf.float64)


def _inner_edges(low: Tensor, high: Tensor, buckets: int) -> Tensor:
    """For each bucket but the first, the least rank that stock puts in it or above."""
    number = tf.constant(np.arange(1.0, buckets)[None])
    start, span = _value(low), _value(high) - _value(low)
    below = tf.zeros_like(number, tf.int64) + tf.cast(low, tf.int64) - 1
    top, one = tf.cast(high, tf.int64), tf.ones([], tf.float64)
    # XLA rewrites division by a constant, a broadcast or a quotient, which changes its rounding.
    # It cannot see through a condition, though this one always holds.
    always = span + number > 0
    width = tf.where(always, span / tf.where(always, one * buckets, one), one)
    for bit in reversed(range(32)):
        trial = below + tf.constant(np.int64(1 << bit))
        position = (_value(tf.cast(tf.minimum(trial, top), tf.int32)) - start) / width
        below = tf.where(position < number, trial, below)  # with no range, 0/0: all are in the last
    return tf.cast(below + 1, tf.int32)
