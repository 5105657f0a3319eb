"""Judges an update. A healthy one costs one read of each gradient and of each weight."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core import blowup, options
from ..._tf import replica_id, tf, xla
from ..._tf.training import variables
from ..._tf.types import Tensor
from ..types import CheckState, Number
from .norms import half_squares, weight_squares
from .placement import on_host
from .update import Update

STRIKES = 10
"""Loss scaling has failed once it has skipped this many updates at a scale of 1 or less, with no
rise in between: those gradients overflow unscaled."""


class Judgement(NamedTuple):
    """What the check makes of an update before it is applied.

    Attributes:
        state: what to store once the update is over. A step that fails then spends no alarm.
        bad: whether this replica found a reason to skip the update.
        alarm: whether to set the step's evidence aside.
        keeps_batch: whether to set its batch aside, for the first spike that is applied.
        skip: whether to leave the update out. All replicas agree on that.
        figures: the part of a `Reading` that is known so far.
    """

    state: CheckState
    bad: Tensor
    alarm: Tensor
    keeps_batch: Tensor
    skip: Tensor
    figures: Tensor


def _in_graph(value: Any) -> Tensor:
    if isinstance(value, (int, float)):
        return tf.constant(float(value), tf.float64)
    wide = xla.cast(tf.convert_to_tensor(variables.unwrapped(value)), tf.float64)
    return wide if wide.shape.rank == 0 else tf.reduce_sum(wide)


def _in_numpy(value: Any) -> np.float64:
    if isinstance(value, (int, float, np.generic)):
        return np.float64(value)
    if variables.is_variable(value):
        value = variables.read_whole(value)
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, np.float64).sum()


def _join(parts: list[Tensor]) -> Tensor:
    return tf.concat([part if part.shape.rank else part[None] for part in parts], 0)


class _Numpy:
    """With `_Ops`, it lets one piece of code judge in a graph and, 20 times faster, in NumPy."""

    number = _in_numpy
    join = np.hstack
    is_finite = np.isfinite
    is_nan = np.isnan
    maximum = np.maximum
    sum = np.sum
    max = np.max
    where = np.where


class _Ops:
    number = _in_graph
    join = _join
    is_finite = tf.math.is_finite
    is_nan = tf.math.is_nan
    maximum = tf.maximum
    sum = tf.reduce_sum
    max = tf.reduce_max
    where = tf.where


def judge(update: Update, before: CheckState, mode: str, alone: bool = False) -> Judgement:
    """`mode` is the option `bad_update`. A flag is a `Number` that is 0 or 1.

    All replicas must call this together, unless each is to decide `alone`.
    """
    squares = half_squares(update.gradients, update.state)
    count = len(update.gradients)
    calc: Any = _Numpy if tf.executing_eagerly() else _Ops
    with on_host():
        loss = calc.number(0 if update.loss is None else update.loss)
        rate = calc.number(0 if update.rate is None else update.rate)
        iterations = calc.number(0 if update.iterations is None else update.iterations)
        scale = calc.number(1 if update.scale is None else update.scale)
        gradient_scale = calc.number(update.gradient_scale)
        of_gradients = squares[:count] if update.state else squares
        norm = (2 * calc.sum(of_gradients)) ** 0.5 / gradient_scale
        has_overflowed = ~calc.is_finite(calc.sum(of_gradients))
        bad_loss = ~calc.is_finite(loss)
        bad_gradients = has_overflowed
        strikes = before.strikes
        if update.scale is not None:
            if update.loss is not None:  # it is scaled too, which can make it Inf but not NaN
                bad_loss &= calc.is_nan(loss) | (scale < math.sqrt(update.loss.dtype.max))
            is_strike = has_overflowed & (scale <= 1)
            strikes = strikes * calc.number(scale <= before.scale) + calc.number(is_strike)
            bad_gradients = is_strike & (strikes >= STRIKES)
        bad_state = ~calc.is_finite(calc.sum(squares[count:])) if update.state else False
        if update.state and update.is_state_excused is not None:
            bad_state &= ~update.is_state_excused
        is_bad = bad_loss | bad_gradients | bad_state | ~calc.is_finite(rate)
        is_finite = ~(is_bad | has_overflowed)
        is_spike = is_finite & blowup.is_spike(norm, before.peak, before.applied)
        is_too_large = False
        if update.limit and mode != "apply":
            largest = (2 * calc.max(of_gradients)) ** 0.5 / gradient_scale
            squared = norm if update.limit.is_global else largest
            is_too_large = is_finite & (squared > update.limit.norm)
            is_bad |= is_too_large
        if options.current().skip_spikes and mode != "apply":
            is_bad |= is_spike
        bad = calc.number(is_bad)
        refused = calc.number(bad_state) if update.is_unapplied else bad
    if mode == "apply":
        refused = calc.number(0)
    elif not alone:
        refused = _sum_over_replicas(refused)
    if mode != "apply" and update.scale is not None and update.gradient_scale is update.scale:
        # The loss scaling of Keras 3 skips an update only if the first replica has overflowed.
        overflow = calc.number(has_overflowed)
        missed = calc.number(_sum_over_replicas(overflow * float(replica_id() == 0)) < 1)
        bad = calc.maximum(bad, overflow * missed)
        refused = calc.number(refused) + calc.number(_sum_over_replicas(overflow)) * missed
    with on_host():
        alarm = (bad > 0) & (before.alarmed < 1)
        skipped = calc.maximum(calc.number(refused > 0), before.halted)
        too_large = calc.number(is_too_large)
        spikes = (before.spikes + 1) * calc.number(is_spike)
        is_applied = is_finite & (skipped < 1) & update.is_for_optimizer
        is_new_normal = (spikes >= blowup.MOST_SPIKES) & (too_large < 1)
        keeps_batch = is_spike & (bad < 1) & (before.spiked < 1)
        peak = blowup.next_peak(norm, before.peak, calc.maximum)
        after = CheckState(
            number=calc.maximum(before.number, iterations) + 1,
            strikes=strikes,
            scale=scale,
            alarmed=calc.maximum(before.alarmed, bad),
            halted=skipped if mode == "stop" else before.halted,
            peak=calc.where(is_applied | is_new_normal, peak, before.peak),
            applied=before.applied + calc.number(is_applied),
            spikes=spikes * calc.number(spikes < blowup.MOST_SPIKES),
            spiked=before.spiked + calc.number(keeps_batch),
        )
        flags = [bad, calc.number(alarm), skipped]
        sizes = [spikes, before.peak, too_large, calc.number(keeps_batch)]
        figures = [after.number, *flags, loss, rate, scale, gradient_scale, *sizes, squares]
        return Judgement(after, bad > 0, alarm, keeps_batch, skipped > 0, calc.join(figures))


def record_of(update: Update, judgement: Judgement) -> Tensor:
    """The whole `Reading`, as the float64 vector that it parses. Call this after the update."""
    if not update.weights:
        return judgement.figures
    squares = weight_squares(update.weights, update.rows)
    with on_host():
        return (np.hstack if tf.executing_eagerly() else _join)([judgement.figures, squares])


def _sum_over_replicas(flag: Number) -> Number:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return flag
    own = tf.identity(tf.cast(flag, tf.float32))
    summed = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, own)
    return summed.numpy() if tf.executing_eagerly() else summed
