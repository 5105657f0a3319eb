"""The reduction in NumPy, for small tensors on the host, where a TensorFlow call costs more."""

from __future__ import annotations

import numpy as np

_SMALLEST_BOUND = 1e-15
_LARGEST_BOUND = 1e300


def bin_values(values: np.ndarray, buckets: int) -> tuple[float, float, np.ndarray] | None:
    """The finite range, and counts for the buckets, NaN, +Inf and -Inf.

    None where the answer could differ from TensorFlow's, which flushes denormals to zero.
    """
    with np.errstate(all="ignore"):
        finite = values.astype(np.float64).ravel()
        counts = np.zeros(buckets + 3, np.int64)
        mask = np.isfinite(finite)
        if not mask.all():
            rest, finite = finite[~mask], finite[mask]
            counts[buckets:] = np.isnan(rest).sum(), (rest > 0).sum(), (rest < 0).sum()
        if not finite.size:
            return 0.0, 0.0, counts
        low, high = float(finite.min()), float(finite.max())
        if any(b and not _SMALLEST_BOUND < abs(b) < _LARGEST_BOUND for b in (low, high)):
            return None
        if low == high:
            counts[buckets - 1] = finite.size
        else:
            finite -= low
            finite /= (high - low) / buckets
            found = np.bincount(finite.astype(np.intp), minlength=buckets)
            counts[:buckets] = found[:buckets]
            counts[buckets - 1] += found[buckets:].sum()
        return low, high, counts


def bucket_table(low: float, high: float, counts: np.ndarray) -> np.ndarray:
    """Rows of left edge, right edge and count."""
    scale = 1.0 if np.isfinite(float(high) - float(low)) else 0.25
    width = (high * scale - low * scale) / len(counts)
    with np.errstate(all="ignore"):
        inner = (low * scale + width * np.arange(1, len(counts))) / scale
    table = np.empty((len(counts), 3))
    table[0, 0], table[1:, 0], table[:-1, 1], table[-1, 1] = low, inner, inner, high
    table[:, 2] = counts
    return table
