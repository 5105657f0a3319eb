"""What a tensor of floats holds, in a few numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._tf import tf
from .._tf.types import Tensor


class Facts(NamedTuple):
    nan: bool
    posinf: bool
    neginf: bool
    zero: bool
    range: tuple[float, float] | None
    """That of its finite values, or None if it has none."""
    size: int
    dtype: tf.DType

    @property
    def bad(self) -> bool:
        return self.nan or self.posinf or self.neginf

    @property
    def like_a_mask(self) -> bool:
        return self.neginf and not (self.nan or self.posinf)

    @property
    def at_limit(self) -> bool:
        """Whether it holds the lowest or the highest value of its type."""
        return self.range is not None and max(map(abs, self.range)) >= float(self.dtype.max)


def describe(tensor: Tensor) -> Facts | None:
    """None for anything but floats. A complex number counts as two."""
    if not isinstance(tensor, tf.Tensor) or not (
        tensor.dtype.is_floating or tensor.dtype.is_complex
    ):
        return None
    array = widened(tensor)
    array = np.stack([array.real, array.imag]) if tensor.dtype.is_complex else array
    finite = np.isfinite(array)
    good, bad = (array, array.ravel()[:0]) if finite.all() else (array[finite], array[~finite])
    kinds = bool(np.isnan(bad).any()), bool((bad > 0).any()), bool((bad < 0).any())
    span = (float(good.min()), float(good.max())) if good.size else None
    return Facts(*kinds, not good.all(), span, array.size, tensor.dtype.real_dtype)


def widened(value: Tensor | np.ndarray) -> np.ndarray:
    """NumPy is slow at float16, and knows no bfloat16."""
    array = np.asarray(value)
    is_narrow = array.dtype.kind in "fV" and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array
