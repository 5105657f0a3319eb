"""Judges an update. A healthy one costs one read of each gradient and of each weight."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import numpy as np

from ..._tf import devices, in_xla, replica_id, tf, without_op_callbacks
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..guarding import warn_on_error
from ..types import CheckState, Number
from .update import Update

STRIKES = 10
"""Loss scaling has failed once it has skipped this many updates at a scale of 1 or less, with no
rise in between: those gradients overflow unscaled."""


class Judgement(NamedTuple):
    """What the check makes of an update before it is applied.

    Attributes:
        state: what to store once the update is over. A step that fails then spends no alarm.
        alarm: whether to set the step's evidence aside.
        skip: whether to leave the update out. All replicas agree on that.
        figures: the part of a `Reading` that is known so far.
        spoils_state: whether the state is not finite or the loss is NaN, whatever the loss scale.
    """

    state: CheckState
    alarm: Tensor
    skip: Tensor
    figures: Tensor
    spoils_state: Tensor


class _Arithmetic(NamedTuple):
    """Lets one piece of code judge in a graph and, 20 times faster than eager ops, in NumPy."""

    number: Callable[[Any], Number]
    is_finite: Callable[[Any], Any]
    is_nan: Callable[[Any], Any]
    maximum: Callable[[Any, Any], Number]
    join: Callable[[list[Any]], Any]
    sum: Callable[[Any], Number]


def _in_graph(value: Any) -> Tensor:
    if isinstance(value, (int, float)):
        return tf.constant(value, tf.float64)
    wide = tf.cast(tf.convert_to_tensor(variables.unwrapped(value)), tf.float64)
    return wide if wide.shape.rank == 0 else tf.reduce_sum(wide)


def _in_numpy(value: Any) -> np.float64:
    if isinstance(value, (int, float, np.generic)):
        return np.float64(value)
    value = variables.unwrapped(value)
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, np.float64).sum()


def _arithmetic() -> _Arithmetic:
    if tf.executing_eagerly():
        return _Arithmetic(_in_numpy, np.isfinite, np.isnan, np.maximum, np.hstack, np.sum)

    def join(parts: list[Tensor]) -> Tensor:
        return tf.concat([part if part.shape.rank else part[None] for part in parts], 0)

    return _Arithmetic(
        _in_graph, tf.math.is_finite, tf.math.is_nan, tf.maximum, join, tf.reduce_sum
    )


def judge(update: Update, before: CheckState, mode: str) -> Judgement:
    """`mode` is the option `bad_update`. A flag is a `Number` that is 0 or 1."""
    squares = half_squares([*update.gradients, *(value for _, value in update.state)])
    count = len(update.gradients)
    calc = _arithmetic()
    with on_host():
        loss = calc.number(0 if update.loss is None else update.loss)
        rate = calc.number(0 if update.rate is None else update.rate)
        iterations = calc.number(0 if update.iterations is None else update.iterations)
        scale = calc.number(1 if update.scale is None else update.scale)
        bad_loss = ~calc.is_finite(loss)
        bad_gradients = ~calc.is_finite(calc.sum(squares[:count] if update.state else squares))
        overflow = calc.number(bad_gradients)
        strikes = before.strikes
        if update.scale is not None:
            if update.loss is not None:  # it is scaled too, which can make it Inf but not NaN
                bad_loss &= calc.is_nan(loss) | (scale < math.sqrt(update.loss.dtype.max))
            bad_gradients &= scale <= 1
            strikes = strikes * calc.number(scale <= before.scale) + calc.number(bad_gradients)
            bad_gradients &= strikes >= STRIKES
        spoils_state = calc.is_nan(loss)
        if update.state:
            spoils_state |= ~calc.is_finite(calc.sum(squares[count:]))
        bad = calc.number(bad_loss | bad_gradients | spoils_state | ~calc.is_finite(rate))
    refused = calc.number(0) if mode == "apply" else _sum_over_replicas(bad)
    if mode != "apply" and update.scale is not None and update.gradient_scale is update.scale:
        # The loss scaling of Keras 3 skips an update only if the first replica has overflowed.
        missed = calc.number(_sum_over_replicas(overflow * float(replica_id() == 0)) < 1)
        bad = calc.maximum(bad, overflow * missed)
        refused = calc.number(refused) + calc.number(_sum_over_replicas(overflow)) * missed
    with on_host():
        alarm = (bad > 0) & (before.alarmed < 1)
        skipped = calc.maximum(calc.number(refused > 0), before.halted)
        after = CheckState(
            number=calc.maximum(before.number, iterations) + 1,
            strikes=strikes,
            scale=scale,
            alarmed=calc.maximum(before.alarmed, bad),
            halted=skipped if mode == "stop" else before.halted,
        )
        flags = [bad, calc.number(alarm), skipped]
        gradient_scale = calc.number(update.gradient_scale)
        figures = calc.join([after.number, *flags, loss, rate, scale, gradient_scale, squares])
        return Judgement(after, alarm, skipped > 0, figures, spoils_state)


def record_of(update: Update, judgement: Judgement) -> Tensor:
    """The whole `Reading`, as the float64 vector that it parses. Call this after the update."""
    squares = weight_squares(update.weights, update.rows)
    with on_host():
        return _arithmetic().join([judgement.figures, squares])


def weight_squares(weights: Sequence[Variable], rows: Sequence[Tensor | None] = ()) -> Tensor:
    """`half_squares` of the weights. Where `rows` has some for a weight, only those count."""
    return half_squares(
        [
            variables.unwrapped(weight).read_value()
            if wanted is None
            else variables.read_rows(weight, wanted)
            for weight, wanted in itertools.zip_longest(weights, rows)
        ]
    )


def measure_weights(weights: Sequence[Variable]) -> np.ndarray:
    """The norm of each weight now. This waits for the device."""
    with warn_on_error("left the first weights unmeasured"), without_op_callbacks():
        return norms(weight_squares(weights))
    return np.zeros(len(weights))


def norms(squares: np.ndarray) -> np.ndarray:
    """The norms for these `half_squares`."""
    return np.sqrt(2 * np.asarray(squares))


def half_squares(tensors: list[Tensor]) -> Tensor:
    """Half of each tensor's sum of squares, which is finite if and only if the tensor is."""

    def each_in(dtype: tf.DType) -> Tensor:
        real = (tf.abs(x) if x.dtype.is_complex else x for x in tensors)
        return tf.stack([tf.nn.l2_loss(x if x.dtype == dtype else tf.cast(x, dtype)) for x in real])

    # XLA fuses the cast into the sum. It cannot pass a size that depends on the data to a branch.
    if avoids_branches() or (in_xla() and not all(x.shape.is_fully_defined() for x in tensors)):
        return each_in(tf.float64)
    # A float32 sum can overflow on finite values, so a suspect is summed again in float64.
    if tf.executing_eagerly():
        rough = np.array(_in_place(tensors) or each_in(tf.float32), np.float64)
        return rough if np.isfinite(rough).all() else each_in(tf.float64).numpy()
    rough = each_in(tf.float32)
    with on_host():
        rough = tf.cast(rough, tf.float64)
        fine = tf.math.is_finite(tf.reduce_sum(rough))
        squares = graphs.cond(fine, lambda: rough, lambda: each_in(tf.float64))
        squares.set_shape([len(tensors)])
        return squares


def _in_place(tensors: list[Tensor]) -> list[float] | None:
    """NumPy can read eager floats on the host where they are, and sooner than an op starts."""
    if not all(tensor.dtype == tf.float32 and "CPU" in tensor.backing_device for tensor in tensors):
        return None
    return [np.vdot(values, values) / 2 for values in map(np.asarray, tensors)]


def avoids_branches() -> bool:
    """True under XLA on a GPU, where a branch or a loop makes the launching thread wait."""
    return in_xla() and devices.is_gpu("")


def on_host() -> ContextManager[None]:
    """A scope for ops on the host, so that a GPU waits for no predicate. XLA has no host."""
    plain = in_xla() or tf.executing_eagerly()
    return contextlib.nullcontext() if plain else tf.device(devices.HOST)


def _sum_over_replicas(flag: Number) -> Number:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return flag
    own = tf.identity(tf.cast(flag, tf.float32))
    summed = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, own)
    return summed.numpy() if tf.executing_eagerly() else summed
