"""The tables of why an op gives NaN or Inf.

A reason is given only if the op's values show it. The gradients of `Svd` and `SelfAdjointEigV2` are
the exception: their reason says how they are computed, which holds for any input.

To explain one more op, add its type to `_FORWARD`, or to `_BACKWARD` if its gradient is what fails,
and add a row to `tests/unit/test_reasons.py` and to `tests/watch/test_op_inputs.py`. A reason is
the end of a sentence, with no full stop: "Its input was from 0 to 3, and log(0) is infinite".
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional, Sequence

import numpy as np

from ..types import Facts
from .arrays import widened

DROPS_VALUES = {
    *("Select", "SelectV2", "Relu", "Relu6", "Maximum", "Minimum", "Max", "Min", "MaxPool"),
    *("MaxPoolV2", "MaxPool3D", "Gather", "GatherV2", "GatherNd", "MulNoNan", "DivNoNan"),
}
"""Ops that can take NaN or Inf and give a finite result."""

_Rule = Callable[..., Optional[str]]
"""Takes the op's inputs as arrays, in the order of `tf.raw_ops`, and gives a reason or None."""


class Overflow(str):
    """A reason which says that the result was too large for its type."""


def _if(found: np.ndarray | bool, reason: str) -> str | None:
    """The `reason`, if anything is `found`."""
    return reason if np.any(found) else None


def _outside(name: str, low: float, high: float = np.inf, poles: Sequence[float] = ()) -> _Rule:
    """The rule for a function that is defined from `low` to `high`, and infinite at the `poles`."""
    domain = f"outside {low:g} to {high:g}" if high < np.inf else f"below {low:g}"
    number = "a negative number" if (low, high) == (0, np.inf) else f"a number {domain}"

    def rule(x: np.ndarray) -> str | None:
        beyond = x[(x < low) | (x > high)]
        if beyond.size:
            example = f", such as {beyond.flat[0]:.9g}," if high < np.inf else ""
            return f"the {name} of {number}{example} is NaN"
        at = x[np.isin(x, poles)]
        return f"{name}({at.flat[0] + 0:g}) is infinite" if at.size else None

    return rule


def _division(x: np.ndarray, y: np.ndarray) -> str | None:
    return _if((x == 0) & (y == 0), "it divided 0 by 0") or _if(y == 0, "it divided by 0")


def _power(x: np.ndarray, y: np.ndarray) -> str | None:
    fraction = _if((x < 0) & (y % 1 != 0), "a negative number to a fractional power is NaN")
    return fraction or _if((x == 0) & (y < 0), "0 to a negative power is infinite")


def _empty(what: str) -> _Rule:
    return lambda x, *_: _if(not x.size, f"its input was empty, and the {what}")


def _label_range(logits: np.ndarray, labels: np.ndarray) -> str | None:
    classes = logits.shape[-1]
    wrong = np.flatnonzero((labels < 0) | (labels >= classes))
    if not wrong.size:
        return None
    return (
        f"the label {labels[wrong[0]]} at index {wrong[0]} is out of range: "
        f"there are {classes} classes, from 0 to {classes - 1}"
    )


def _all_masked(logits: np.ndarray, *_: np.ndarray) -> str | None:
    rows = np.argwhere((logits == -np.inf).all(-1)).tolist()
    place = f", at {rows[0]}" if rows and rows[0] else ""
    return _if(bool(rows), f"a whole row of its input was -Inf{place}: all of that row is masked")


def _not_positive_definite(matrix: np.ndarray) -> str | None:
    """Nothing else makes a Cholesky factor of a finite matrix fail."""
    if not np.isfinite(matrix).all():
        return None
    lowest = np.linalg.eigvalsh(matrix.astype(np.result_type(matrix, np.float64))).min()
    within = " within rounding" if lowest > 0 else ""
    return f"the matrix is not positive definite{within}: its lowest eigenvalue is {lowest + 0:.3g}"


def _ctc(
    logits: np.ndarray, indices: np.ndarray, labels: np.ndarray, steps: np.ndarray
) -> str | None:
    """CTC needs a time step for each symbol of a label, and a blank between two equal ones."""
    for row in range(len(steps)):
        label = labels[indices[:, 0] == row]
        needed = len(label) + int((label[1:] == label[:-1]).sum())
        if needed > steps[row]:
            return (
                f"the label in row {row} of the batch does not fit: "
                f"its {len(label)} symbols need {needed} time steps, and there are {steps[row]}"
            )
    return None


_FORWARD: dict[str, _Rule] = {
    "Log": _outside("log", 0, poles=[0]),
    "Log1p": _outside("log1p", -1, poles=[-1]),
    "Sqrt": _outside("sqrt", 0),
    "Rsqrt": _outside("rsqrt", 0, poles=[0]),
    "Acos": _outside("acos", -1, 1),
    "Asin": _outside("asin", -1, 1),
    "Acosh": _outside("acosh", 1),
    "Atanh": _outside("atanh", -1, 1, poles=[-1, 1]),
    "Erfinv": _outside("erfinv", -1, 1, poles=[-1, 1]),
    "Lgamma": lambda x: _if((x <= 0) & (x % 1 == 0), "lgamma is infinite at 0, -1, -2 and so on"),
    "Digamma": lambda x: _if(
        (x <= 0) & (x % 1 == 0), "digamma has no finite value at 0, -1, -2 and so on"
    ),
    **dict.fromkeys(("RealDiv", "Div", "FloorDiv", "FloorMod"), _division),
    **dict.fromkeys(("Reciprocal", "Inv"), lambda x: _if(x == 0, "it divided by 0")),
    "Pow": _power,
    "Mul": lambda x, y: _if((x == 0) & np.isinf(y) | np.isinf(x) & (y == 0), "0 times Inf is NaN"),
    "Mean": _empty("mean of no values is NaN"),
    "Max": _empty("maximum of no values is -Inf"),
    "Min": _empty("minimum of no values is +Inf"),
    "Cholesky": _not_positive_definite,
    "SparseSoftmaxCrossEntropyWithLogits": _label_range,
    **dict.fromkeys(("Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits"), _all_masked),
    **dict.fromkeys(("CTCLoss", "CTCLossV2"), _ctc),
}


class _Singularity(NamedTuple):
    """The gradient of an op is infinite where its input at `position` is one of the `points`."""

    name: str
    points: tuple[float, ...] = (0,)
    position: int = 0


_BACKWARD = {
    "Sqrt": _Singularity("sqrt at 0"),
    "Rsqrt": _Singularity("rsqrt at 0"),
    "Log": _Singularity("log at 0"),
    "Acos": _Singularity("acos at -1 and 1", (-1, 1)),
    "Asin": _Singularity("asin at -1 and 1", (-1, 1)),
    "Atanh": _Singularity("atanh at -1 and 1", (-1, 1)),
    "Acosh": _Singularity("acosh at 1", (1,)),
    "Pow": _Singularity("a power below 1, at a base of 0,"),
    **dict.fromkeys(("RealDiv", "Div", "Reciprocal"), _Singularity("a division by 0", position=-1)),
}

_NEVER_SINGULAR = {
    *("Add", "AddV2", "AddN", "BiasAdd", "Sub", "Mul", "MulNoNan", "Square", "SquaredDifference"),
    *("Exp", "Expm1", "Sinh", "Cosh", "Cast", "Sum", "Mean", "Prod", "Cumprod", "L2Loss"),
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv", "Conv2D"),
    *("Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNative"),
}
"""The types of op that can spoil finite inputs only by overflowing."""
_ELSE_OVERFLOW = ("Pow", "RealDiv", "Div", "Reciprocal")
"""These have overflowed if their rule finds nothing."""


def forward(op: str, inputs: Sequence[np.ndarray], result: Facts) -> str | None:
    """Why an op of this type gave a bad `result` for these `inputs`."""
    arrays = list(map(widened, inputs))
    if any(array.dtype.kind not in "fiub" for array in arrays):
        return None
    with np.errstate(all="ignore"):
        reason = _FORWARD[op](*arrays) if op in _FORWARD else None
    can_overflow = op in _NEVER_SINGULAR or op in _ELSE_OVERFLOW
    if reason is None and can_overflow and all(np.isfinite(array).all() for array in arrays):
        return _overflow("the result", result)
    return reason


def backward(op: str, inputs: Sequence[Facts], result: Facts) -> str | None:
    """Why the gradient of an op of this type, which had these `inputs`, gave a bad `result`."""
    is_smooth_power = op == "Pow" and len(inputs) == 2 and min(inputs[1].range or [0]) >= 1
    if op in _BACKWARD and inputs and not is_smooth_power:
        name, points, position = _BACKWARD[op]
        facts = inputs[position]
        if any(facts.zero if point == 0 else point in (facts.range or ()) for point in points):
            return f"the gradient of {name} is infinite"
    if op in ("SelfAdjointEigV2", "Svd"):
        return "this gradient divides by the differences between its eigenvalues or singular values"
    is_plain = op in _NEVER_SINGULAR and not any(facts.bad for facts in inputs)
    return _overflow("its gradient", result) if is_plain else None


def _overflow(subject: str, result: Facts) -> Overflow:
    return Overflow(f"{subject} overflows {result.dtype}, which ends at {result.largest:.5g}")
