"""The kernel for a GPU: the histograms of many tensors of 16- and 32-bit floats in one program.

The tensors are cut into rows of equal length. One pass finds each tensor's range. A search over a
few numbers then finds the exact float at which stock's float64 formula starts each bucket, and a
second pass counts the values at or above each of those. So an element meets only float32
comparisons: no float64, and no atomic add.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from .._tf import tf
from .._tf.types import Tensor, Values
from . import cutting, kernels
from .binned import Binned

WIDTH = 4096
MAX_BUCKETS = 128
"""The second pass compares each value with every edge, so more buckets take the scatter."""

# A float's rank is an int32 that sorts as the float does.
_INF = 0x7F800000
_LEAST_NORMAL = 0x00800000
_MAX = np.finfo(np.float32).max


def fits(values: Values, buckets: object) -> bool:
    narrow = values.dtype.size <= 2 or values.dtype == tf.float32
    return narrow and isinstance(buckets, int) and buckets <= MAX_BUCKETS


def binned(tensors: Sequence[Values], buckets: int) -> Tensor:
    """A packed `Binned` for each tensor. Only a single one may have an unknown size."""
    if tensors[0].shape.is_fully_defined():
        floats, owners, _ = cutting.cut(tensors, WIDTH)
    else:
        floats = tf.stop_gradient(tf.cast(tensors[0], tf.float32))
        floats = floats if _is_cut(floats) else tf.reshape(floats, [1, -1])

    def per_tensor(per_row: Tensor, reduce: Callable[..., Tensor], neutral: object) -> Tensor:
        if len(tensors) == 1:
            return reduce(per_row, 0, keepdims=True)
        own = tf.equal(owners, tf.range(len(tensors), dtype=tf.int64)[:, None])[:, :, None]
        return reduce(tf.where(own, per_row, tf.cast(neutral, per_row.dtype)), 1)

    # XLA would store anything that was computed from the values before the second pass.
    low, high = (bound[:, None] for bound in kernels.row_ranges(floats))
    low = per_tensor(low, tf.reduce_min, _MAX)
    high = per_tensor(high, tf.reduce_max, -_MAX)
    low, high = (tf.where(low <= high, _rank(bound), 0) for bound in (low, high))

    # Where each starts: -Inf, the buckets and +Inf. A NaN reaches none.
    ends = [np.array([ranks] * len(tensors), np.int32) for ranks in ([-_INF, 1 - _INF], [_INF])]
    starts = _float(tf.concat([ends[0], _inner_edges(low, high, buckets), ends[1]], 1))
    starts = starts if len(tensors) == 1 else tf.gather(starts, owners)
    reached = tf.reduce_sum(tf.cast(floats[:, None, :] >= starts[:, :, None], tf.int32), 2)
    reached = per_tensor(tf.cast(reached, tf.int64), tf.reduce_sum, 0)
    sizes = tf.stack([tf.size(tensor, tf.int64) for tensor in tensors])[:, None]
    nan = sizes - reached[:, :1]
    counts = reached[:, :-1] - reached[:, 1:]
    nonfinite = tf.concat([nan, reached[:, -1:], counts[:, :1]], 1)
    return Binned(_value(low)[:, 0], _value(high)[:, 0], counts[:, 1:], nonfinite).pack()


def _is_cut(values: Values) -> bool:
    return values.shape.rank == 2 and values.shape[1] == WIDTH


def _rank(floats: Tensor) -> Tensor:
    bits = tf.bitcast(floats, tf.int32)
    return tf.where(bits < 0, tf.int32.min - bits, bits)


def _float(ranks: Tensor) -> Tensor:
    return tf.bitcast(tf.where(ranks < 0, tf.int32.min - ranks, ranks), tf.float32)


def _value(ranks: Tensor) -> Tensor:
    """As float64, with denormals flushed to zero as on the host, where stock runs."""
    return tf.cast(_float(tf.where(tf.abs(ranks) < _LEAST_NORMAL, 0, ranks)), tf.float64)


def _inner_edges(low: Tensor, high: Tensor, buckets: int) -> Tensor:
    """For each bucket but the first, the least rank that stock puts in it or above."""
    number = tf.constant(np.arange(1.0, buckets)[None])
    start = _value(low)
    span = _value(high) - _value(low)
    below = tf.zeros_like(number, tf.int64) + tf.cast(low, tf.int64) - 1
    top = tf.cast(high, tf.int64)
    one = tf.ones([], tf.float64)
    # XLA rewrites division by a constant, a broadcast or a quotient, which changes its rounding.
    # It cannot see through a condition, though this one always holds.
    always = span + number > 0
    width = tf.where(always, span / tf.where(always, one * buckets, one), one)
    for bit in reversed(range(32)):
        trial = below + tf.constant(np.int64(1 << bit))
        position = (_value(tf.cast(tf.minimum(trial, top), tf.int32)) - start) / width
        below = tf.where(position < number, trial, below)  # with no range, 0/0: all are in the last
    return tf.cast(below + 1, tf.int32)
