"""The passes over a tensor, as plain ops that XLA fuses.

Each takes a vector of any real dtype. None holds an Inf constant, which would trip
`enable_check_numerics()` on clean data.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._tf import tf

FLOAT64_MAX = float(np.finfo(np.float64).max)
NONFINITE_SLOTS = 3
"""NaN, +Inf and -Inf are counted in this many slots after the buckets."""

MAX_PRIVATE_SLOTS = 1 << 17


def _positive_limits() -> list[float]:
    limits = [1e-12]
    while limits[-1] * 1.1 < 1e20:
        limits.append(limits[-1] * 1.1)
    return limits


_POSITIVE_LIMITS = np.array(_positive_limits())
V1_LIMITS = np.concatenate(
    [[-FLOAT64_MAX], -_POSITIVE_LIMITS[::-1], [0.0], _POSITIVE_LIMITS, [FLOAT64_MAX]]
)
"""The fixed upper limits of the buckets of a v1 histogram."""


def widen(values: Any) -> Any:
    """`values` as floats that order and round as their float64 cast does."""
    narrow = values.dtype.is_floating and values.dtype.size <= 4
    return tf.cast(values, tf.float32 if narrow else tf.float64)


def finite_range(values: Any) -> list[Any]:
    """The least and greatest finite value as float64. The least is greater if there is none."""
    values = widen(values)
    finite, top = tf.math.is_finite(values), tf.constant(values.dtype.max, values.dtype)
    low = tf.reduce_min(tf.where(finite, values, top))
    high = tf.reduce_max(tf.where(finite, values, tf.constant(values.dtype.min, values.dtype)))
    return [tf.cast(low, tf.float64), tf.cast(high, tf.float64)]


def bucket_counts(values: Any, skip: Any, low: Any, high: Any, buckets: Any, lanes: int) -> Any:
    """Counts for `buckets` equal buckets from `low` to `high`, then for NaN, +Inf and -Inf."""
    if skip is None and lanes > 1:
        skip = tf.cast(high < low, tf.int64)  # always 0, but cannot be folded to a constant
    slot = _bucket_slots(values, low, high, buckets)
    return _count(values, slot, buckets + NONFINITE_SLOTS, skip, lanes)


def paired_counts(values: Any, skip: Any, low: Any, high: Any, buckets: int) -> Any:
    """`bucket_counts` for an even number of values, two at a time: a CPU scatters one by one."""
    skipped, half = buckets + NONFINITE_SLOTS, tf.size(values, tf.int64) // 2
    first, second = (
        tf.where(_positions(part, own) >= 0, _bucket_slots(part, low, high, buckets), skipped)
        for part, own in zip(tf.split(values, 2), (skip, skip - half))
    )
    side = skipped + 1
    pairs = tf.math.unsorted_segment_sum(tf.ones_like(first), first * side + second, side * side)
    pairs = tf.cast(tf.reshape(pairs, [side, side]), tf.int64)
    return (tf.reduce_sum(pairs, 0) + tf.reduce_sum(pairs, 1))[:skipped]


def bucket_table(low: Any, high: Any, counts: Any, dtype: Any) -> Any:
    """Rows of left edge, right edge and count, rounded as stock's are."""
    buckets = tf.size(counts)
    scale, start, width = _grid(low, high, buckets, dtype)
    inner = start + width * tf.cast(tf.range(1, buckets), tf.float64)
    inner = inner if scale is None else inner / scale
    left, right = tf.concat([[low], inner], 0), tf.concat([inner, [high]], 0)
    return tf.stack([left, right, tf.cast(counts, tf.float64)], axis=1)


def limit_counts(values: Any, skip: Any, lanes: int) -> list[Any]:
    """Counts for `V1_LIMITS` and the non-finite kinds; the finite range, sum and sum of squares."""
    values = widen(values)
    finite = tf.math.is_finite(values)
    exact = tf.cast(tf.where(finite, values, tf.zeros([], values.dtype)), tf.float64)
    magnitude = tf.abs(exact)
    # A logarithm finds the nearest limit; one exact comparison says which side of it we are on.
    rough = tf.cast(tf.clip_by_value(magnitude, 1e-12, 1e20), tf.float32)
    steps = (tf.math.log(rough) - math.log(1e-12)) / math.log(1.1)
    nearest = tf.clip_by_value(tf.cast(steps + 0.5, tf.int64), 0, len(_POSITIVE_LIMITS) - 1)
    limit = tf.gather(_POSITIVE_LIMITS, nearest)
    zero = len(V1_LIMITS) // 2
    below = zero - nearest - tf.cast(limit < magnitude, tf.int64)
    above = zero + 1 + nearest + tf.cast(limit <= magnitude, tf.int64)
    bucket = tf.cast(tf.where(exact < 0, below, above), tf.int32)
    slot = _or_kind(values, finite, bucket, len(V1_LIMITS))
    counts = _count(values, slot, len(V1_LIMITS) + NONFINITE_SLOTS, skip, lanes)

    exact = tf.where(_positions(values, skip) >= 0, exact, tf.zeros([], tf.float64))
    return [counts, *finite_range(values), tf.reduce_sum(exact), tf.reduce_sum(exact * exact)]


def _bucket_slots(values: Any, low: Any, high: Any, buckets: Any) -> Any:
    scale, start, width = _grid(low, high, buckets, values.dtype)
    values = widen(values)
    finite = tf.math.is_finite(values)
    offset = tf.cast(values, tf.float64)
    offset = (offset if scale is None else offset * scale) - start
    # XLA turns division by a scalar into multiplication, which moves values that sit on an edge
    # into the wrong bucket. It leaves a divisor that varies by element alone.
    binned = finite & (width > 0)
    position = offset / tf.where(binned, width, tf.ones([], tf.float64))
    bucket = tf.cast(tf.minimum(position, tf.cast(buckets - 1, tf.float64)), tf.int32)
    return _or_kind(values, finite, tf.where(binned, bucket, buckets - 1), buckets)


def _or_kind(values: Any, finite: Any, bucket: Any, buckets: Any) -> Any:
    """Each value's slot: its bucket if it is finite, and otherwise that of its kind."""
    kind = tf.where(values > 0, buckets + 1, tf.where(values < 0, buckets + 2, buckets))
    return tf.where(finite, bucket, kind)


def _grid(low: Any, high: Any, buckets: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """A factor that keeps `high - low` finite, and the scaled start and bucket width."""
    one, scale = tf.ones([], tf.float64), None
    if dtype == tf.float64:
        scale = tf.where(high / 2 - low / 2 > FLOAT64_MAX / 2, one / 4, one)
        low, high = low * scale, high * scale
    # Not a constant divisor, for the reason given in `_bucket_slots`.
    return scale, low, (high - low) / tf.where(high > low, tf.cast(buckets, tf.float64), one)


def _positions(values: Any, skip: Any) -> Any:
    """0, 1, 2, ... less `skip`. TensorFlow would fold a plain range into a huge constant."""
    size, width = tf.size(values, tf.int64), 1024  # a GPU does plain int32 sums on the host
    starts = tf.range((size + width - 1) // width) * width - skip
    return tf.reshape(starts[:, None] + tf.range(width, dtype=tf.int64), [-1])[:size]


def _count(values: Any, slot: Any, slots: Any, skip: Any, lanes: int) -> Any:
    """One integer scatter that leaves out the first `skip` values.

    With `lanes` above 1, neighbouring values go to private copies of the slots, so that a GPU's
    atomic adds do not contend even when every value falls in one bucket.
    """
    # With nothing to skip these are all 1. Not tf.ones, which a GPU would make on the host.
    counted = tf.cast(slot, tf.int64) >= 0 if skip is None else _positions(values, skip) >= 0
    weights = tf.cast(counted, tf.int32)
    if lanes == 1:
        return tf.cast(tf.math.unsorted_segment_sum(weights, slot, slots), tf.int64)
    copies = tf.clip_by_value(MAX_PRIVATE_SLOTS // slots, 1, lanes)
    slot = slot * copies + tf.cast(_positions(values, skip), tf.int32) % copies
    private = tf.math.unsorted_segment_sum(weights, slot, slots * copies)
    return tf.reduce_sum(tf.cast(tf.reshape(private, [slots, copies]), tf.int64), axis=1)
