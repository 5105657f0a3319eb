"""Marks finite values that may later explain a NaN: a leap in size, or the reason for a 0."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..._tf import tf
from ..decide import arrays
from ..types import DETERMINANT, EMPTY_MASK, LEAP, LOST_EPSILON, OWN_SUM, Facts
from .values import Clue, OpRun, Value

_LEAP = 1e4
"""A result has leapt if it is this many times as large as its op's inputs, and as 1."""
_DIVISIONS = ("RealDiv", "Div", "DivNoNan")
_CAN_LEAP = frozenset({*_DIVISIONS, "Reciprocal", "Rsqrt", "Exp", "Pow"})
_KEEPS_ZEROS = frozenset(
    {"Cast", "Reshape", "ExpandDims", "Squeeze", "Sqrt", "Minimum", "Tile", "BroadcastTo"}
)


def of_result(run: OpRun, inputs: Sequence[Value], facts: Facts) -> Clue | None:
    """The clue of a finite result. It is passed on for as long as it can explain anything."""
    earlier = [value.clue for value in inputs if value.clue]
    if facts.magnitude >= _LEAP:
        leaps = (clue for clue in earlier if clue.kind == LEAP)
        return next(leaps, None) or _leap(run, inputs, facts)
    if run.type == "MatrixDeterminant":
        return Clue(DETERMINANT, run)
    if not facts.zero:
        return None
    if run.type in _KEEPS_ZEROS:
        return next((clue for clue in earlier if clue.kind != LEAP), None)
    if run.type in ("Add", "AddV2", "Maximum") and any(map(_is_half_zero, inputs)):
        return Clue(LOST_EPSILON, run)
    if run.type == "Sum":
        summed = inputs[0].tensor
        return Clue(EMPTY_MASK if _is_mask(inputs[0]) else OWN_SUM, run, summed=id(summed))
    return None


def of_inputs(op: str, inputs: Sequence[Value]) -> list[Clue]:
    """Those that bear on an op of this type, if it or its gradient gives NaN or Inf."""

    def bears(clue: Clue, index: int) -> bool:
        is_divisor = op in _DIVISIONS and index == 1
        if clue.kind == OWN_SUM:
            return is_divisor and clue.summed == id(inputs[0].tensor)
        if clue.kind == LOST_EPSILON:
            return is_divisor or op in ("Log", "Sqrt", "Rsqrt", "Reciprocal")
        return {LEAP: True, EMPTY_MASK: is_divisor, DETERMINANT: op == "Log"}[clue.kind]

    clues = [value.clue for at, value in enumerate(inputs) if value.clue and bears(value.clue, at)]
    return list({clue.kind: clue for clue in reversed(clues)}.values())


def is_times_zero(run: OpRun, inputs: Sequence[Value]) -> bool:
    """Whether a product has a factor of 0 wherever its other factor is not finite."""
    if run.type != "Mul" or not all(value.facts for value in inputs):
        return False
    for bad, other in (inputs, inputs[::-1]):
        if bad.lineage and not other.lineage and other.facts and other.facts.zero:
            spoiled = arrays.not_finite(_array(bad))
            return not (spoiled & (_array(other) != 0)).any()
    return False


def _leap(run: OpRun, inputs: Sequence[Value], facts: Facts) -> Clue | None:
    largest = max((value.facts.magnitude for value in inputs if value.facts), default=0.0)
    has_leapt = largest < _LEAP and facts.magnitude >= _LEAP * max(largest, 1)
    if run.type in _CAN_LEAP and has_leapt and not run.is_backward():
        return Clue(LEAP, run, (largest, facts.magnitude))
    return None


def _is_half_zero(value: Value) -> bool:
    facts = value.facts
    is_constant = value.made_from == frozenset()
    return is_constant and facts is not None and facts.dtype == "float16" and facts.range == (0, 0)


def _is_mask(value: Value) -> bool:
    """Values that are all 0 could be anything, so it must have a 1 too."""
    if value.facts is None or value.facts.range != (0, 1):
        return False
    return bool(np.isin(_array(value), (0, 1)).all())


def _array(value: Value) -> np.ndarray:
    return np.asarray(tf.cast(value.tensor, tf.float32))
