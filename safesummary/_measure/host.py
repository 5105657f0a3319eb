"""The reduction in NumPy, for small tensors on the host, where a TensorFlow op costs more."""

from __future__ import annotations

import math

import numpy as np

from .._core.ledger import Tally

_ORDINARY = 1e-15, 1e300
"""With both bounds zero or of a size between these, no denormal or overflow moves a value."""

_ONE_FINITE = Tally(1)


def binned(rows: np.ndarray, buckets: int) -> np.ndarray:
    """`reduce.binned` for each row of a matrix."""
    result = np.zeros((len(rows), 2 + buckets + 3))
    if not rows.size:
        return result
    with np.errstate(all="ignore"):
        values, bad = rows.astype(np.float64), None
        low, high = bounds = result[:, 0], result[:, 1]
        low[:], high[:] = values.min(1), values.max(1)
        if not all(map(math.isfinite, result[:, :2].ravel().tolist())):
            bad = ~np.isfinite(values)
            kinds = buckets + (values[bad] > 0) + 2 * (values[bad] < 0)
            low[:] = np.where(bad, np.inf, values).min(1)
            high[:] = np.where(bad, -np.inf, values).max(1)
            result[low > high] = 0
        sizes = map(abs, filter(None, result[:, :2].ravel().tolist()))
        if not all(_ORDINARY[0] < size < _ORDINARY[1] for size in sizes):
            tiny = np.finfo(np.float64 if rows.itemsize == 8 else np.float32).tiny
            for array in (values, *bounds):  # TensorFlow flushes denormals to zero
                array[abs(array) < tiny] = 0
            scale = np.where(np.isfinite(high - low), 1, 0.25)
            values, low, high = values * scale[:, None], low * scale, high * scale
        values -= low[:, None]
        values /= ((high - low) / buckets)[:, None]
        slots = np.fmin(values, buckets - 1, out=values).astype(np.intp)  # 0/0 is the last too
    if bad is not None:
        slots[bad] = kinds
    if len(rows) > 1:
        slots += np.arange(len(rows))[:, None] * (buckets + 3)
    counts = np.bincount(slots.ravel(), minlength=len(rows) * (buckets + 3))
    result[:, 2:] = counts.reshape(len(rows), -1)
    return result


def tally(binned: np.ndarray) -> Tally:
    counts = binned[2:].tolist()
    return Tally(int(sum(counts)), *map(int, counts[-3:]))


def scalar_tally(value: float | np.ndarray) -> Tally:
    if math.isfinite(value):
        return _ONE_FINITE
    return Tally(1, int(value != value), int(value == math.inf), int(value == -math.inf))


def table(binned: np.ndarray) -> np.ndarray:
    """Stock's rows of left edge, right edge and count."""
    (low, high), buckets = binned[:2].tolist(), len(binned) - 5
    scale = 1.0 if math.isfinite(high - low) else 0.25
    edges = np.arange(buckets, dtype=np.float64)
    edges *= (high * scale - low * scale) / buckets
    edges += low * scale
    rows = np.empty((buckets, 3))
    rows[:, 0] = edges if scale == 1 else edges / scale
    rows[:-1, 1], rows[:, 2] = rows[1:, 0], binned[2:-3]
    rows[0, 0], rows[-1, 1] = low, high
    return rows
