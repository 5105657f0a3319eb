"""Divides the ops behind an update into those that can be run again, and their sources."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from .._tf import graphs, in_xla, tf
from .._tf.types import Op, Tensor

VARIABLES = frozenset({"Variable", "VariableV2"})
WEIGHT_READS = VARIABLES | {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
FEEDS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})

_NESTING = {"Switch": 1, "RefSwitch": 1, "Enter": 1, "RefEnter": 1, "Exit": -2, "RefExit": -2}
_MERGES = frozenset({"Merge", "RefMerge"})
V1_CONTROL_FLOW = frozenset({*_NESTING, *_MERGES})


class Plan(NamedTuple):
    pure: list[Op]
    """The ops to run again, in order."""
    sources: list[Tensor]
    """What they start from: the batch, the weights, random draws, the results of other ops."""
    compiled: bool


NOTHING = Plan([], [], False)


def make(targets: Sequence[Tensor]) -> Plan:
    found = graphs.upstream(target.op for target in targets)
    ops = [op for op in targets[0].graph.get_operations() if op in found]
    nested = _in_v1_control_flow(ops)
    if any(target.op in nested for target in targets):
        return NOTHING
    pure = dict.fromkeys(op for op in ops if op not in nested and _is_pure(op))
    sources = {}
    for op in ops:
        for tensor in op.inputs:
            if tensor.op in pure or tensor.op in nested or not _is_plain(tensor):
                continue
            # What one function hands to another can be all of its activations, so is left alone.
            if op in pure or (tensor.dtype.is_floating and not graphs.has_body(tensor.op)):
                sources[tensor.name] = tensor
    return Plan(list(pure), list(sources.values()), in_xla())


def _is_pure(op: Op) -> bool:
    if op.type in FEEDS or op.type in V1_CONTROL_FLOW or "PyFunc" in op.type:
        return False
    return (
        not graphs.is_stateful(op)
        and not graphs.has_body(op)
        and all(map(_is_plain, [*op.inputs, *op.outputs]))
    )


def _is_plain(tensor: Tensor) -> bool:
    dtype = tensor.dtype.base_dtype
    numeric = dtype.is_floating or dtype.is_integer or dtype == tf.bool
    return numeric and (tensor.op.type in VARIABLES or not graphs.is_reference(tensor))


def _in_v1_control_flow(ops: list[Op]) -> set[Op]:
    """The ops in a branch or a loop. Reading one from outside would keep the update from running.

    TensorFlow's own record of this leaves out the gradient of a cond, so the nesting is counted.
    """
    if not any(op.type in _NESTING for op in ops):
        return set()
    depth: dict[Op, int] = {}
    for op in ops[0].graph.get_operations():
        before = [tensor.op for tensor in op.inputs]
        ends_cond = op.type in _MERGES and not before[0].type.endswith("Enter")
        deepest = max((depth.get(each, 0) for each in before + op.control_inputs), default=0)
        depth[op] = max(0, deepest + _NESTING.get(op.type, 0) - ends_cond)
    return {op for op in ops if depth[op]}
