"""The ops that judge an update. A healthy one costs a single read of each gradient."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, ContextManager, NamedTuple

import numpy as np

from .._tf import graphs, in_xla, tf
from .._tf.types import Tensor

STRIKES = 10
"""Loss scaling has failed once it has skipped this many updates at a scale of 1 or less, with no
rise in between: those gradients overflow unscaled."""

FRESH = (0.0, 0.0, 0.0)
"""The state between updates: their number, the strikes, and the last scale."""
CLOSED = (0.0, float(STRIKES), 0.0)
"""A state in which the alarm has been raised, so that nothing more is set aside."""


class Update(NamedTuple):
    """One call of an optimizer."""

    names: list[str]
    gradients: list[Tensor]
    loss: Tensor | None
    done: Tensor | None
    """How many updates the optimizer says it has made."""
    scale: Tensor | None
    """The loss scale, if it is dynamic."""
    gradient_scale: Tensor | float

    @property
    def targets(self) -> list[Tensor]:
        return self.gradients if self.loss is None else [self.loss, *self.gradients]


class Reading(NamedTuple):
    """What Python learns of one update."""

    number: int
    alarm: bool
    """True once: for the update whose sources were set aside."""
    loss: float
    scale: float
    gradient_scale: float
    norms: np.ndarray
    """Of each gradient, unscaled."""
    norm: float

    @classmethod
    def parse(cls, record: np.ndarray) -> Reading:
        number, alarm, loss, scale, gradient_scale = record[:5].tolist()
        with np.errstate(all="ignore"):
            norms = np.sqrt(2 * record[5:]) / gradient_scale
            norm = float(np.sqrt(2 * record[5:].sum()) / gradient_scale)
        return cls(int(number), bool(alarm), loss, scale, gradient_scale, norms, norm)


class Checked(NamedTuple):
    state: Tensor
    record: Tensor
    """A `Reading`, as a float64 vector."""
    kept: list[Tensor]


def check(
    update: Update, state: Tensor, keep: Callable[[], list[Tensor]], unkept: list[Tensor]
) -> Checked:
    """Judges `update`. Runs `keep` if it may raise the alarm, and gives `unkept` if not."""
    # A float32 sum of squares can overflow on finite gradients, so a suspect is summed again in
    # float64. XLA fuses the cast into the sum, and can afford it every time.
    rough = _half_squares(update.gradients, tf.float64 if in_xla() else tf.float32)
    with on_host():
        rough = tf.cast(rough, tf.float64)
        loss, done = _number(update.loss, 0.0), _number(update.done, 0.0)
        scale, gradient_scale = _number(update.scale, 1.0), _number(update.gradient_scale, 1.0)
        number, strikes, last_scale = tf.unstack(state, len(FRESH))
        number = tf.maximum(number, done) + 1
        bad_loss, bad_gradients, blow = _is_bad(loss), _is_bad(rough), float(STRIKES)
        if update.scale is not None:
            if update.loss is not None:  # it is scaled too, which can make it Inf but not NaN
                bad_loss &= tf.math.is_nan(loss) | (scale < math.sqrt(update.loss.dtype.max))
            bad_gradients, blow = bad_gradients & (scale <= 1), 1.0
            strikes *= _as_number((scale <= last_scale) | (strikes >= STRIKES))

        def look_closer() -> list[Tensor]:
            exact = rough if in_xla() else _half_squares(update.gradients, tf.float64)
            more = STRIKES * _as_number(bad_loss) + blow * _as_number(_is_bad(exact))
            kept = keep()
            with tf.control_dependencies(kept):
                return [strikes + more, exact, *kept[: len(unkept)]]

        suspect = (bad_loss | bad_gradients) & (strikes < STRIKES)
        after, squares, *kept = graphs.rarely(suspect, look_closer, [strikes, rough, *unkept])
        alarm = _as_number(suspect & (after >= STRIKES))
        record = tf.concat([tf.stack([number, alarm, loss, scale, gradient_scale]), squares], 0)
        record.set_shape([5 + len(update.gradients)])
        return Checked(tf.stack([number, after, scale]), record, kept)


def on_host() -> ContextManager[None]:
    """So that a GPU is waited for once, and never has to hold the evidence. XLA has no host."""
    return contextlib.nullcontext() if in_xla() else tf.device("cpu:0")


def _half_squares(gradients: list[Tensor], dtype: tf.DType) -> Tensor:
    def one(gradient: Tensor) -> Tensor:
        real = tf.abs(gradient) if gradient.dtype.is_complex else gradient
        return tf.nn.l2_loss(tf.cast(real, dtype))

    return tf.stack([one(gradient) for gradient in gradients])


def _number(value: Tensor | float | None, default: float) -> Tensor:
    if value is None or isinstance(value, (int, float)):
        return tf.constant(default if value is None else value, tf.float64)
    wide = tf.cast(tf.convert_to_tensor(value), tf.float64)
    return wide if wide.shape.rank == 0 else tf.reduce_sum(wide)


def _as_number(condition: Tensor) -> Tensor:
    return tf.cast(condition, tf.float64)


def _is_bad(values: Tensor) -> Tensor:
    return ~tf.math.is_finite(values if values.shape.rank == 0 else tf.reduce_sum(values))
