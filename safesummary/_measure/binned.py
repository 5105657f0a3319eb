"""What a reduction finds, and the one place that knows how that is laid out as a vector."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._tf import is_tensor, tf

Numbers = Any
"""Float64 values, as a tensor or as an array."""

NONFINITE_SLOTS = 3
"""A kernel counts NaN, +Inf and -Inf in this many slots after the buckets."""


class Binned(NamedTuple):
    """The range and the counts of one tensor, or with a further first axis those of many.

    It is packed into one vector for each tensor wherever it leaves a function or a device.
    """

    low: Numbers
    """With `high`, the range of the finite values. It is 0 to 0 if there are none."""
    high: Numbers
    counts: Numbers
    """Of the finite values, in equal buckets along the last axis."""
    nonfinite: Numbers
    """The counts of NaN, +Inf and -Inf, along the last axis."""

    @staticmethod
    def of_slots(low: Numbers, high: Numbers, slots: Numbers) -> Binned:
        """From a kernel's counts."""
        return Binned(low, high, slots[..., :-NONFINITE_SLOTS], slots[..., -NONFINITE_SLOTS:])

    @staticmethod
    def unpack(packed: Numbers) -> Binned:
        return Binned.of_slots(packed[..., 0], packed[..., 1], packed[..., 2:])

    @staticmethod
    def packed_length(buckets: int) -> int:
        return 2 + buckets + NONFINITE_SLOTS

    def pack(self) -> Numbers:
        if not is_tensor(self.counts):
            return np.concatenate([np.stack(self[:2], -1), self.counts, self.nonfinite], -1)
        counts = (tf.cast(part, tf.float64) for part in (self.counts, self.nonfinite))
        return tf.concat([tf.stack([self.low, self.high], -1), *counts], -1)

    def without_padding(self, padding: Numbers) -> Binned:
        """Takes off the NaNs with which each tensor was filled up."""
        padding = tf.expand_dims(tf.cast(padding, self.nonfinite.dtype), -1)
        only_nan = tf.constant([1, 0, 0], self.nonfinite.dtype)
        return self._replace(nonfinite=self.nonfinite - padding * only_nan)
