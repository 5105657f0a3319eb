"""Puts a diagnosis into words. Each sentence states only what was seen."""

from __future__ import annotations

import linecache
import os
import statistics
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from .._tf import graphs, optimizers
from .._tf.types import Op, Tensor
from . import notes
from .check import Reading
from .diagnosis import Diagnosis, is_batch, known_inputs
from .plan import V1_CONTROL_FLOW, VARIABLES, WEIGHT_READS
from .replay import Facts

GROWTH = 10
"""A gradient norm this many times its earlier median counts as growing."""
_MOST_LISTED = 5
_ARITHMETIC = ("Add", "Sub", "Mul", "Square", "Exp", "Cast", "Sum", "Mean", "Prod", "L2Loss")
_CONTRACTIONS = ("MatMul", "BatchMatMul", "Einsum", "BiasAdd", "Conv", "DepthwiseConv")


class Culprit(NamedTuple):
    name: str | None = None
    layer: str | None = None
    file: str | None = None
    line: int | None = None


def culprit(diagnosis: Diagnosis) -> Culprit:
    if diagnosis.origin == "unknown":
        return Culprit()
    tensor = diagnosis.trail[0]
    if diagnosis.origin in ("batch", "weights"):
        return Culprit(_input(tensor) if diagnosis.origin == "batch" else _weight(tensor.op))
    return _located(_forward(tensor.op))


def explain(diagnosis: Diagnosis, names: list[str], reading: Reading) -> list[str]:
    if diagnosis.obstacle:
        return [symptoms(names, reading), diagnosis.obstacle]
    name, facts = culprit(diagnosis).name, diagnosis.facts[diagnosis.trail[0].name]
    if diagnosis.origin == "batch":
        rows = _listed([str(row) for row in facts.rows])
        where = f" in row{'s' * (len(facts.rows) > 1)} {rows}" if rows else ""
        return [f"The batch was already bad: {name} has {_kinds(facts)}{where}."]
    if diagnosis.origin == "weights":
        return [
            f"The variable '{name}' already held {_kinds(facts)} when the step began:",
            "it was loaded or assigned so, or an update with finite gradients left it so.",
        ]
    return [*_birth(diagnosis), *_first_nan(diagnosis), *_cleared(diagnosis, reading)]


def trend(norms: Sequence[float]) -> list[str]:
    """`norms` are those of the last updates that were finite."""
    if len(norms) < 2:
        return []
    earlier, span = statistics.median(norms[: len(norms) // 2]), f"the last {len(norms)} updates"
    if norms[-1] > GROWTH * earlier > 0:
        return [
            f"The gradient norm had grown from {earlier:.3g} to {norms[-1]:.3g} over {span},",
            "as it does when the learning rate is too high.",
        ]
    return [
        f"The gradient norm had not been growing: {min(norms):.3g} to {max(norms):.3g} in {span}."
    ]


def symptoms(names: list[str], reading: Reading) -> str:
    bad = [name for name, norm in zip(names, reading.norms) if not np.isfinite(norm)]
    loss = "" if np.isfinite(reading.loss) else f"The loss is {reading.loss}. "
    if not bad:
        return loss + "The gradients are finite."
    # Weights are listed from the input onwards, and the backward pass meets them in reverse.
    return loss + f"{len(bad)} of {len(names)} gradients are not finite; the last is '{bad[-1]}'."


def _birth(diagnosis: Diagnosis) -> Iterator[str]:
    tensor, facts = diagnosis.trail[0], diagnosis.facts
    op = _forward(tensor.op)
    backward, enclosing = diagnosis.origin == "backward", _enclosing(op)
    what = f"the backward pass of {enclosing or op.type}" if backward else enclosing or op.type
    if backward and notes.is_backward(op):
        what = f"{enclosing or op.type}, during the backward pass"
    yield from _place(f"Born {'inside' if enclosing and not backward else 'in'} {what}", op)
    if enclosing:
        given = [facts[each.name] for each in known_inputs(tensor.op, facts)]
        state = "held -Inf" if any(each.bad for each in given) else "were finite, as far as seen"
        yield f"Its inputs {state}. Watch cannot see inside it;"
        yield "tf.debugging.enable_check_numerics() can, in a run without XLA."
        return
    inputs = [facts.get(each.name) for each in op.inputs if each.dtype.is_floating]
    ranges = [f"from {f.range[0]:.3g} to {f.range[1]:.3g}" for f in inputs if f and f.range]
    if len(ranges) == len(inputs) > 0:
        reason = _reason(op, [each for each in inputs if each], tensor, backward)
        plural = "s" * (len(ranges) > 1)
        yield f"Its input{plural} ran {_listed(ranges)}{f', and {reason}' if reason else ''}."


def _reason(op: Op, inputs: list[Facts], result: Tensor, backward: bool) -> str | None:
    first, last = inputs[0], inputs[-1]
    negative = first.range is not None and first.range[0] < 0
    name = op.type.lower()
    if op.type in ("Log", "Sqrt", "Rsqrt"):
        if negative:
            return f"the {name} of a negative number is NaN"
        if first.zero and backward:
            return f"the gradient of {name} at 0 is infinite"
        return f"{name}(0) is infinite" if first.zero else None
    if op.type in ("RealDiv", "Div", "Reciprocal") and last.zero:
        return "it divided by 0"
    if op.type.startswith(_ARITHMETIC + _CONTRACTIONS):  # these have no singular point
        dtype = result.dtype.base_dtype
        subject = "its gradient" if backward else "the result"
        return f"{subject} overflows {dtype.name}, which ends at {float(dtype.max):.5g}"
    return None


def _first_nan(diagnosis: Diagnosis) -> Iterator[str]:
    """A -Inf may be meant as a mask. Then the fault lies with the op that it turned to NaN."""
    first, *rest = diagnosis.trail
    spoilt = [each.op for each in rest if diagnosis.facts[each.name].nan]
    if spoilt and diagnosis.origin == "forward" and diagnosis.facts[first.name].like_a_mask:
        op = _forward(spoilt[0])
        phase = "the backward pass of " * (op is not spoilt[0])
        yield from _place(f"That -Inf became NaN in {phase}{op.type}", op)


def _cleared(diagnosis: Diagnosis, reading: Reading) -> Iterator[str]:
    groups = {
        "the batch": [each for each in diagnosis.sources if is_batch(each)],
        "the weights": [each for each in diagnosis.sources if each.op.type in WEIGHT_READS],
    }
    if any(graphs.has_body(each.op) for each in diagnosis.trail):
        del groups["the weights"]  # a function reads its own
    finite = [
        name
        for name, group in groups.items()
        if group and not any(diagnosis.facts.get(t.name, Facts(nan=True)).bad for t in group)
    ]
    if diagnosis.origin == "backward" and reading.loss and np.isfinite(reading.loss):
        finite.append("the loss")
    if finite:
        verb = "was" if len(finite) == 1 and finite != ["the weights"] else "were"
        yield f"{_listed(finite).capitalize()} {verb} finite."


def _place(sentence: str, op: Op) -> Iterator[str]:
    _, layer, file, line = _located(op)
    scope = op.name.rpartition("/")[0]
    sentence += f", in layer '{layer}'" if layer else f", in scope '{scope}'" if scope else ""
    yield sentence + (":" if file else ".")
    if file and line:
        yield f"  {os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}".rstrip()


def _located(op: Op) -> Culprit:
    return Culprit(op.type, notes.layer_of(op), *(graphs.user_frame(op) or ()))


def _forward(op: Op) -> Op:
    return (notes.forward_of(op) if notes.is_backward(op) else None) or op


def _enclosing(op: Op) -> str | None:
    """What to call an op that holds others."""
    if op.type.endswith(("While", "Exit")) or op.type.startswith(("TensorList", "TensorArray")):
        return "a loop"
    if op.type.endswith(("If", "Case")) or op.type in V1_CONTROL_FLOW:
        return "a branch of a cond"
    return "a nested function" if graphs.has_body(op) else None


def _input(tensor: Tensor) -> str:
    named = notes.input_names(tensor.graph).get(tensor.name)
    if named or tensor.op.type.startswith("Placeholder"):
        return named or tensor.op.name
    return f"component {tensor.value_index} of {tensor.op.name}"


def _weight(op: Op) -> str:
    if op.type in VARIABLES:
        return op.name
    variable = graphs.variable_read_by(op)
    return op.inputs[0].op.name if variable is None else optimizers.name_of(variable)


def _kinds(facts: Facts) -> str:
    return _listed([kind for kind, there in zip(("NaN", "+Inf", "-Inf"), facts) if there])


def _listed(items: list[str]) -> str:
    if len(items) > _MOST_LISTED:
        items = [*items[:_MOST_LISTED], f"{len(items) - _MOST_LISTED} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
