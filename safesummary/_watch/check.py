"""Judges an update. A healthy one costs one read of each gradient and of each weight."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import numpy as np

from .._tf import devices, graphs, in_xla, replica_id, tf, variables
from .._tf.types import Tensor
from .._tf.variables import Variable

STRIKES = 10
"""Loss scaling has failed once it has skipped this many updates at a scale of 1 or less, with no
rise in between: those gradients overflow unscaled."""
LARGE_TABLE = 1 << 18
"""Of a larger weight with a sparse gradient, only the rows that the update touched are checked."""

Number = Any
"""A float64 scalar: a tensor in a graph, and NumPy's in an eager step."""


class Update(NamedTuple):
    """One call of an optimizer."""

    weights: list[Variable]
    gradients: list[Tensor]
    rows: list[Tensor | None]
    """For each large table, the rows that its gradient is for."""
    loss: Tensor | None = None
    state: Sequence[tuple[str, Tensor]] = ()
    """What the forward pass wrote to variables, such as BatchNorm's statistics, with its name."""
    rate: Tensor | float | None = None
    done: Tensor | None = None
    """How many updates the optimizer says it has made."""
    scale: Tensor | None = None
    """The loss scale, if it is dynamic."""
    gradient_scale: Tensor | float = 1.0


class Memory(NamedTuple):
    """What the check carries from one update to the next."""

    number: Number = 0.0
    strikes: Number = 0.0
    scale: Number = 0.0
    alarmed: Number = 0.0
    """1 once an update's sources have been set aside. They then stay as they are."""
    halted: Number = 0.0
    """1 once `bad_update="stop"` has refused an update."""

    def cleared(self) -> Memory:
        """With which the next bad update raises the alarm, and a good one is applied."""
        return Memory(self.number, scale=self.scale)


class Reading(NamedTuple):
    """What Python learns of one update."""

    number: int
    bad: bool
    alarm: bool
    """True once: for the update whose sources were set aside."""
    skipped: bool
    loss: float
    rate: float
    scale: float
    gradient_scale: float
    gradients: np.ndarray
    """The norm of each, unscaled."""
    weights: np.ndarray
    """The norm of each, after the update."""
    state: np.ndarray

    @classmethod
    def parse(cls, record: np.ndarray, count: int) -> Reading:
        """`count` is the number of weights."""
        number, bad, alarm, skipped, *figures = record[:8].tolist()
        with np.errstate(all="ignore"):
            norms = np.sqrt(2 * record[8:])
            gradients = norms[:count] / figures[-1]
        flags = bool(bad), bool(alarm), bool(skipped)
        return cls(int(number), *flags, *figures, gradients, norms[-count:], norms[count:-count])  # type: ignore[call-arg]

    @property
    def norm(self) -> float:
        return total(self.gradients)


class Judgement(NamedTuple):
    memory: Memory
    alarm: Tensor
    skip: Tensor
    """All replicas agree on it."""
    figures: Tensor
    """The part of a `Reading` that is known before the update."""
    spoils_state: Tensor
    """Whether the state is not finite or the loss is NaN. Loss scaling causes neither."""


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
        return tf.concat([each if each.shape.rank else each[None] for each in parts], 0)

    return _Arithmetic(
        _in_graph, tf.math.is_finite, tf.math.is_nan, tf.maximum, join, tf.reduce_sum
    )


def judge(update: Update, memory: Memory, mode: str) -> Judgement:
    """`mode` is the option `bad_update`."""
    squares = half_squares([*update.gradients, *(value for _, value in update.state)])
    m, count = _arithmetic(), len(update.gradients)
    with on_host(), np.errstate(all="ignore"):
        loss, rate, done = (m.number(0 if x is None else x) for x in _optional(update))
        scale, strikes = m.number(1 if update.scale is None else update.scale), memory.strikes
        bad_gradients = ~m.is_finite(m.sum(squares[:count] if update.state else squares))
        overflow, bad_loss = m.number(bad_gradients), ~m.is_finite(loss)
        if update.scale is not None:
            if update.loss is not None:  # it is scaled too, which can make it Inf but not NaN
                bad_loss &= m.is_nan(loss) | (scale < math.sqrt(update.loss.dtype.max))
            bad_gradients &= scale <= 1
            strikes = strikes * m.number(scale <= memory.scale) + m.number(bad_gradients)
            bad_gradients &= strikes >= STRIKES
        spoils_state = m.is_nan(loss)
        if update.state:
            spoils_state |= ~m.is_finite(m.sum(squares[count:]))
        bad = bad_loss | bad_gradients | spoils_state | ~m.is_finite(rate)
        flag = m.number(bad)
    refused = m.number(0) if mode == "apply" else _on_any_replica(flag)
    if mode != "apply" and update.scale is not None and update.gradient_scale is update.scale:
        # The loss scaling of Keras 3 skips an update only if the first replica has overflowed.
        missed = m.number(_on_any_replica(overflow * float(replica_id() == 0)) < 1)
        flag = m.maximum(flag, overflow * missed)
        refused = m.number(refused) + m.number(_on_any_replica(overflow)) * missed
    with on_host():
        alarm = (flag > 0) & (memory.alarmed < 1)
        skipped = m.maximum(m.number(refused > 0), memory.halted)
        number = m.maximum(memory.number, done) + 1
        halted = skipped if mode == "stop" else memory.halted
        after = Memory(number, strikes, scale, m.maximum(memory.alarmed, flag), halted)
        flags = [flag, m.number(alarm), skipped]
        figures = [number, *flags, loss, rate, scale, m.number(update.gradient_scale), squares]
        return Judgement(after, alarm, skipped > 0, m.join(figures), spoils_state)


def conclude(update: Update, judgement: Judgement) -> Tensor:
    """The whole `Reading`, as a float64 vector. Call it after the update."""
    squares = weight_squares(update.weights, update.rows)
    with on_host():
        return _arithmetic().join([judgement.figures, squares])


def weight_squares(weights: Sequence[Variable], rows: Sequence[Tensor | None]) -> Tensor:
    plain = map(variables.unwrapped, weights)
    parts = [w.read_value() if r is None else tf.gather(w, r) for w, r in zip(plain, rows)]
    return half_squares(parts)


def half_squares(tensors: list[Tensor]) -> Tensor:
    """For each tensor half its sum of squares, which is finite if and only if the tensor is."""

    def each_in(dtype: tf.DType) -> Tensor:
        real = (tf.abs(each) if each.dtype.is_complex else each for each in tensors)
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
    if not all(each.dtype == tf.float32 and "CPU" in each.backing_device for each in tensors):
        return None
    with np.errstate(all="ignore"):
        return [np.vdot(values, values) / 2 for values in map(np.asarray, tensors)]


def total(norms: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(norms).sum()))


def avoids_branches() -> bool:
    """Under XLA on a GPU, a branch or a loop makes the thread that launches the step wait."""
    return in_xla() and devices.is_gpu("")


def on_host() -> ContextManager[None]:
    """So that a GPU never waits for a predicate, nor holds the evidence. XLA has no host."""
    plain = in_xla() or tf.executing_eagerly()
    return contextlib.nullcontext() if plain else tf.device(devices.HOST)


def _optional(update: Update) -> tuple[Any, Any, Any]:
    return update.loss, update.rate, update.done


def _on_any_replica(flag: Number) -> Number:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return flag
    own = tf.identity(tf.cast(flag, tf.float32))
    summed = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, own)
    return summed.numpy() if tf.executing_eagerly() else summed
