"""`stats()`: the reduction on its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Iterator, NamedTuple

from .. import _tf
from .._core.guard import Fault
from .._tf import tf
from .._tf.types import Tensor, TensorLike, Values
from . import coerce, reduce
from .binned import Binned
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

    def __repr__(self) -> str:
        if not hasattr(self.size, "numpy"):
            return "Stats(<the tensors of a graph>)"
        counts = (f"{name}={int(value)}" for name, value in zip(self._fields[:4], self))
        rest = (f"{name}={float(getattr(self, name)):.6g}" for name in ("fraction", "min", "max"))
        return f"Stats({', '.join([*counts, *rest])})"


class _Quiet(Checks):
    def report(self, fault: Fault) -> None:
        """Nothing is being logged, so there is no tag to warn about."""


@_tf.without_autograph
def stats(tensor: TensorLike) -> Stats:
    """Counts NaN and Inf: eagerly, in graphs and under XLA.

    Args:
        tensor: whatever `histogram` accepts, or a nest of such, like a batch in a dict. A nest is
            counted as a whole, without its strings.

    Returns:
        Scalar tensors. `min` and `max` are those of the finite values, and NaN if there are none.

    Raises:
        TypeError: if `tensor` holds no numbers.

    >>> safesummary.stats({"x": [1.0, 3.0, float("nan")], "y": float("inf"), "id": "a"})
    Stats(size=4, nan=1, posinf=1, neginf=0, fraction=0.5, min=1, max=3)
    """
    with _tf.without_op_callbacks(), tf.name_scope("stats"):
        shape = [Binned.packed_length(1)]
        packed = [tf.reshape(reduce.binned(values, 1), shape) for values in _numbers(tensor)]
        low, high, in_bucket, kinds = Binned.unpack(tf.stop_gradient(tf.stack(packed)))
        counts = [in_bucket[:, 0], *tf.unstack(kinds, axis=1)]
        some = counts[0] > 0
        top = tf.ones_like(low) * tf.float64.max
        bounds = tf.reduce_min(tf.where(some, low, top)), tf.reduce_max(tf.where(some, high, -top))
        nan = tf.constant(float("nan"), tf.float64)
        finite, *nonfinite = (tf.cast(tf.reduce_sum(part), tf.int64) for part in counts)
        bounded = (tf.where(finite > 0, bound, nan) for bound in bounds)
        return Stats(tf.add_n([finite, *nonfinite]), *nonfinite, *bounded)


def _numbers(nest: TensorLike) -> list[Values]:
    found = []
    detail = "got an empty nest"
    for leaf in _leaves(nest):
        try:
            found.append(coerce.numeric(_Quiet("stats"), leaf))
        except Fault as fault:
            detail = fault.detail
    if not found:
        raise TypeError(f"safesummary: stats() {detail}")
    return found


def _leaves(nest: TensorLike) -> Iterator[TensorLike]:
    """A list of plain numbers is one leaf."""
    items = list(nest.values()) if isinstance(nest, Mapping) else nest
    if isinstance(nest, Mapping) or (
        isinstance(nest, (list, tuple)) and not all(isinstance(x, (int, float)) for x in nest)
    ):
        for item in items:
            yield from _leaves(item)
    else:
        yield nest
