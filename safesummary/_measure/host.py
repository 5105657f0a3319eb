"""The work in NumPy: reducing small tensors, where an op costs more, and making stock's tables."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from .._core.ledger import Tally
from .binned import NONFINITE_SLOTS, Binned

_ORDINARY = 1e-15, 1e300
"""With both bounds zero or of a size between these, no denormal or overflow moves a value."""

_all_finite = functools.lru_cache(maxsize=1024)(Tally)


class Counted(NamedTuple):
    """One tensor's histogram."""

    table: np.ndarray
    """Stock's rows of left edge, right edge and count."""
    tally: Tally


def binned(rows: np.ndarray, buckets: int) -> Binned:
    """For each row of a matrix."""
    slots_per_row = buckets + NONFINITE_SLOTS
    bounds = np.zeros((2, len(rows)))
    if not rows.size:
        return Binned.of_slots(bounds[0], bounds[1], np.zeros((len(rows), slots_per_row)))
    with np.errstate(all="ignore"):
        values = rows.astype(np.float64)
        bad = None
        low, high = bounds
        low[:] = rows.min(1)
        high[:] = rows.max(1)
        if not all(map(math.isfinite, bounds.ravel().tolist())):
            bad = ~np.isfinite(values)
            kinds = buckets + (values[bad] > 0) + 2 * (values[bad] < 0)
            low[:] = np.where(bad, np.inf, values).min(1)
            high[:] = np.where(bad, -np.inf, values).max(1)
            bounds[:, low > high] = 0
        sizes = map(abs, filter(None, bounds.ravel().tolist()))
        if not all(_ORDINARY[0] < size < _ORDINARY[1] for size in sizes):
            tiny = np.finfo(np.float64 if rows.itemsize == 8 else np.float32).tiny
            for array in (values, bounds):  # TensorFlow flushes denormals to zero
                array[abs(array) < tiny] = 0
            scale = np.where(np.isfinite(high - low), 1, 0.25)
            values = values * scale[:, None]
            low = low * scale
            high = high * scale
        values -= low[:, None]
        values /= ((high - low) / buckets)[:, None]
        slots = np.fmin(values, buckets - 1, out=values).astype(np.intp)  # 0/0 is the last too
    if bad is not None:
        slots[bad] = kinds
    if len(rows) > 1:
        slots += np.arange(len(rows))[:, None] * slots_per_row
    counts = np.bincount(slots.ravel(), minlength=len(rows) * slots_per_row)
    return Binned.of_slots(bounds[0], bounds[1], counts.reshape(len(rows), -1))


def counted(many: Binned) -> list[Counted]:
    """The tables and tallies of many tensors, in one pass."""
    low = many.low[:, None]
    high = many.high[:, None]
    tensors, buckets = many.counts.shape
    # Both operands are halved first, because the span itself may overflow.
    is_wide = high / 2 - low / 2 > np.finfo(np.float64).max / 2
    scale = np.where(is_wide, 0.25, 1.0) if is_wide.any() else 1.0
    tables = np.empty((tensors, buckets, 3))
    edges = np.arange(buckets) * ((high * scale - low * scale) / buckets) + low * scale
    edges = edges / scale
    tables[:, :, 0] = edges
    tables[:, :-1, 1] = edges[:, 1:]
    tables[:, :, 2] = many.counts
    tables[:, 0, 0] = many.low
    tables[:, -1, 1] = many.high
    sizes = (many.counts.sum(1) + many.nonfinite.sum(1)).astype(np.int64).tolist()
    tallies = list(map(_all_finite, sizes))
    for index in np.flatnonzero(many.nonfinite.any(1)):
        tallies[index] = Tally(sizes[index], *map(int, many.nonfinite[index]))
    return list(map(Counted, tables, tallies))


def scalar_tally(value: float | np.ndarray) -> Tally:
    if math.isfinite(value):
        return _all_finite(1)
    return Tally(1, int(value != value), int(value == math.inf), int(value == -math.inf))
