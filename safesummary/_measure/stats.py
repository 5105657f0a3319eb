"""`stats()`: the reduction on its own."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _tf
from .._core.guard import Fault
from .._live.call import Call
from .._tf import tf
from . import coerce, reduce


class Stats(NamedTuple):
    """Scalar tensors: int64 counts, and the float64 range of the finite values."""

    size: Any
    nan: Any
    posinf: Any
    neginf: Any
    min: Any
    max: Any

    @property
    def fraction(self) -> Any:
        """The share of values that are not finite; 0 for an empty tensor."""
        bad = tf.cast(self.nan + self.posinf + self.neginf, tf.float64)
        return bad / tf.cast(tf.maximum(self.size, 1), tf.float64)


class _Quiet(Call):
    def report(self, fault: Fault) -> None:
        """Nothing is being logged, so there is no tag to warn about."""


@_tf.without_autograph
def stats(tensor: Any) -> Stats:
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
        low, high, counts = reduce.binned(values, 1)
        finite, *nonfinite = tf.unstack(counts, 4)
        bounds = tf.stack([tf.convert_to_tensor(bound, tf.float64) for bound in (low, high)])
        bounds = tf.where(finite > 0, bounds, tf.constant(float("nan"), tf.float64))
        return Stats(tf.reduce_sum(counts), *nonfinite, *tf.unstack(tf.stop_gradient(bounds)))
