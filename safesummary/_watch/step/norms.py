"""Sums of squares: one number for each tensor, which gives its norm and whether it is finite."""

from __future__ import annotations

import collections
import itertools
from typing import Hashable, Sequence

import numpy as np

from ..._measure import cutting, kernels, rows
from ..._tf import in_xla, tf, without_op_callbacks, xla
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..guarding import warn_on_error
from .placement import avoids_branches, is_small, on_host
from .update import State

_LARGEST_SQUARED = 1e140
"""A larger float64 counts as this large, or our own sum of squares would overflow."""
_SHRINK = 2.0**-80
"""Times this, no row of float32 has a sum of squares that overflows."""


def weight_squares(weights: Sequence[Variable], rows: Sequence[Tensor | None] = ()) -> Tensor:
    """`half_squares` of the weights. Where `rows` has some for a weight, only those count."""
    return half_squares(
        [
            variables.read_whole(weight) if wanted is None else variables.read_rows(weight, wanted)
            for weight, wanted in itertools.zip_longest(weights, rows)
        ]
    )


def measure_weights(weights: Sequence[Variable]) -> np.ndarray:
    """The norm of each weight now. This waits for the device."""
    with warn_on_error("left the first weights unmeasured"), without_op_callbacks():
        return of(weight_squares(weights))
    return np.zeros(len(weights))


def of(squares: np.ndarray) -> np.ndarray:
    """The norms for these `half_squares`."""
    return np.sqrt(2 * np.asarray(squares))


def half_squares(plain: Sequence[Tensor], state: Sequence[State] = ()) -> Tensor:
    """Half of each tensor's sum of squares, which is finite if and only if the tensor is.

    That of each `state` follows. It is finite unless the state has newly stopped being so.
    """
    tensors = [*plain, *(written.value for written in state)]
    if not tensors:
        return np.zeros(0) if tf.executing_eagerly() else tf.zeros([0], tf.float64)

    def roughly() -> Tensor:
        return tf.stack([tf.nn.l2_loss(_real(x, tf.float32)) for x in tensors])

    def exactly() -> Tensor:
        return tf.stack([tf.nn.l2_loss(_wide(x)) for x in [*plain, *map(_changes, state)]])

    if avoids_branches():
        # If a later kernel compared the state with its old value, XLA would keep a copy of that.
        changes = [_changes(each) for each in state]
        is_fixed = changes and all(each.shape.is_fully_defined() for each in changes)
        return _together([*plain, *(xla.barrier(changes) if is_fixed else changes)])
    # XLA fuses the cast into the sum. It cannot pass a size that depends on the data to a branch.
    if in_xla() and not all(x.shape.is_fully_defined() for x in tensors):
        return exactly()
    # A float32 sum can overflow on finite values, so a suspect is summed again in float64.
    if tf.executing_eagerly():
        rough = np.array(_in_place(tensors) or roughly(), np.float64)
        return rough if np.isfinite(rough).all() else exactly().numpy()
    small = [is_small(x) for x in tensors]
    if all(small):
        return exactly()
    if any(small):
        return _apart(plain, state, small)
    rough = roughly()
    with on_host():
        rough = tf.cast(rough, tf.float64)
        fine = tf.math.is_finite(tf.reduce_sum(rough))
        squares = graphs.cond(fine, lambda: rough, exactly)
        squares.set_shape([len(tensors)])
        return squares


def _apart(plain: Sequence[Tensor], state: Sequence[State], chosen: list[bool]) -> Tensor:
    """`half_squares`, taken for the `chosen` ones and for the others in turn."""
    parts = [
        half_squares(
            list(itertools.compress(plain, mask)),
            list(itertools.compress(state, mask[len(plain) :])),
        )
        for mask in (chosen, [not each for each in chosen])
    ]
    order = np.argsort(np.logical_not(chosen), kind="stable")
    with on_host():
        return tf.gather(tf.concat(parts, 0), np.argsort(order))


def _together(tensors: Sequence[Tensor]) -> Tensor:
    """For XLA on a GPU: in a few kernels however many tensors there are, and in float32."""
    rooms = cutting.Rooms()
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        size = tensor.shape.num_elements()
        is_alone = size is None or not kernels.is_narrow(tensor)
        groups[index if is_alone else rooms.find(size, rows.WIDTH)].append(index)
    sums = [_by_rows([tensors[index] for index in group]) for group in groups.values()]
    return tf.gather(tf.concat(sums, 0), np.argsort(np.concatenate(list(groups.values())))) / 2


def _by_rows(tensors: Sequence[Tensor]) -> Tensor:
    if not kernels.is_narrow(tensors[0]):
        return tf.reduce_sum(tf.square(_wide(tensors[0])))[None]
    cut = cutting.cut(tensors, rows.WIDTH, filler=0.0)
    plain, shrunk = (
        tf.cast(tf.reduce_sum(tf.square(matrix), 1, keepdims=True), tf.float64)
        for matrix in (cut.matrix, cut.matrix * _SHRINK)
    )
    by_row = tf.where(tf.math.is_finite(plain), plain, shrunk / _SHRINK**2)
    return cut.per_tensor(by_row, tf.reduce_sum, 0)[:, 0]


def _real(x: Tensor, dtype: tf.DType) -> Tensor:
    real = tf.abs(x) if x.dtype.is_complex else x
    return real if real.dtype == dtype else xla.cast(real, dtype)


def _wide(x: Tensor) -> Tensor:
    wide = _real(x, tf.float64)
    if x.dtype.real_dtype.base_dtype != tf.float64:
        return wide
    return tf.where(tf.math.is_finite(wide), tf.minimum(tf.abs(wide), _LARGEST_SQUARED), wide)


def _changes(state: State) -> Tensor:
    """Its values, with 0 for those that do not count."""
    if state.before is None:
        return state.value
    dtype = tf.float32 if kernels.is_narrow(state.value) else tf.float64
    value = _real(state.value, dtype)
    before = _real(state.before, dtype)
    is_excused = tf.equal(value, before) | tf.math.is_nan(before) | tf.equal(value, -np.inf)
    return tf.where(is_excused, tf.zeros_like(value), value)


def _in_place(tensors: list[Tensor]) -> list[float] | None:
    """NumPy can read eager floats on the host where they are, and sooner than an op starts."""
    if not all(tensor.dtype == tf.float32 and "CPU" in tensor.backing_device for tensor in tensors):
        return None
    return [np.vdot(values, values) / 2 for values in map(np.asarray, tensors)]
