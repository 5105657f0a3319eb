"""`stats()`: the reduction on its own."""

from __future__ import annotations

from typing import NamedTuple

from .. import _tf
from .._core.guard import Fault
from .._tf import tf
from .._tf.types import Tensor, TensorLike
from . import coerce, reduce
from .checks import Checks


class Stats(NamedTuple):
    """Scalar tensors: int64 counts, and the float64 range of the finite values."""

    size: Tensor
    nan: Tensor
    posinf: Tensor
    neginf: Tensor
    min: Tensor
    max: Tensor

    @property
    def fraction(self) -> Tensor:
        """The share of values that are not finite; 0 for an empty tensor."""
        bad = tf.cast(self.nan + self.posinf + self.neginf, tf.float64)
        return bad / tf.cast(tf.maximum(self.size, 1), tf.float64)


class _Quiet(Checks):
    def report(self, fault: Fault) -> None:
        """Nothing is being logged, so there is no tag to warn about."""


@_tf.without_autograph
def stats(tensor: TensorLike) -> Stats:
    """Counts NaN and Inf in whatever `histogram` accepts: eagerly, in graphs and under XLA.

    `min` and `max` are NaN if no value is finite.

    >>> found = stats([1.0, 3.0, float("nan"), float("inf")])
    >>> int(found.nan), float(found.max), float(found.fraction)
    (1, 3.0, 0.5)

    Raises:
        TypeError: if `tensor` holds no numbers.
    """
    with _tf.unobserved(), tf.name_scope("stats"):
        try:
            values = coerce.numeric(_Quiet("stats"), tensor)
        except Fault as fault:
            raise TypeError(f"safesummary: stats() {fault.detail}") from None
        binned = tf.stop_gradient(tf.reshape(reduce.binned(values, 1), [6]))
        counts = tf.cast(binned[2:], tf.int64)
        finite, *nonfinite = tf.unstack(counts)
        bounds = tf.where(finite > 0, binned[:2], tf.constant(float("nan"), tf.float64))
        return Stats(tf.reduce_sum(counts), *nonfinite, *tf.unstack(bounds))
