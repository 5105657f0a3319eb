"""Looking at NumPy arrays of any float type."""

from __future__ import annotations

import numpy as np

from ..types import Facts


def facts_of(array: np.ndarray, largest: float | None = None) -> Facts:
    """A complex number counts as two. For a type that NumPy lacks, pass its `largest` value."""
    parts = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
    values = widened(parts)
    finite = np.isfinite(values)
    good = values if finite.all() else values[finite]
    bad = values[~finite]
    return Facts(
        nan=bool(np.isnan(bad).any()),
        posinf=bool((bad == np.inf).any()),
        neginf=bool((bad == -np.inf).any()),
        zero=not good.all(),
        range=(float(good.min()), float(good.max())) if good.size else None,
        size=values.size,
        dtype=parts.dtype.name,
        largest=float(largest or np.finfo(parts.dtype).max),
    )


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in float32, if they are narrower. NumPy is slow at those, or lacks them."""
    is_narrow = array.dtype.kind in "fV" and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def not_finite(array: np.ndarray) -> np.ndarray:
    """For each value, whether it is NaN or Inf. An integer or a string never is."""
    values = widened(array)
    if values.dtype.kind in "fc":
        return np.asarray(~np.isfinite(values))
    return np.zeros(values.shape, bool)
