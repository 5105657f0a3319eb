"""Finds the ops behind an update, and the sources from which they can be run again."""

from __future__ import annotations

from typing import Any, Container, NamedTuple, Sequence

from ..._core import options
from ..._tf import in_xla, op_order, tf
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Handle, Variable
from ..._tf.types import Graph, Op, Tensor
from . import origins

REFERENCE_VARIABLES = frozenset({"Variable", "VariableV2"})
FEEDS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
ITERATORS = ("IteratorGetNext", "OptionalGetValue", "QueueDequeue", "MultiDeviceIteratorGet")
GATHERS = frozenset({"ResourceGather", "ResourceGatherNd", "GatherV2", "GatherNd"})

_NESTING = {"Switch": 1, "RefSwitch": 1, "Enter": 1, "RefEnter": 1, "Exit": -2, "RefExit": -2}
_MERGES = frozenset({"Merge", "RefMerge"})
_WITHOUT_EFFECT = frozenset({"Assert", "PrintV2", "Print", "VarHandleOp", "CheckNumerics"})


class Source(NamedTuple):
    """A value that a bad step sets aside."""

    key: str
    tensor: Tensor
    """The value itself, or the handle of a variable that still holds it."""
    variable: str | None = None
    """The name of the variable whose value it is."""
    identity: int = 0
    """One of that variable's `identities`."""
    is_whole: bool = True
    """False for the rows that an op has gathered from a large table."""

    @property
    def spec(self) -> tf.TensorSpec:
        return variables.spec(self.tensor) or tf.TensorSpec(
            self.tensor.shape, self.tensor.dtype.base_dtype
        )

    def value(self) -> Tensor:
        return variables.read(self.tensor) if self.tensor.dtype == tf.resource else self.tensor


class ReplayPlan(NamedTuple):
    """What a replay of one update's graph runs, and what it starts from."""

    ops: list[Op]
    sources: list[Source]
    """The batch, the variables, and the results of ops that cannot be run again."""
    variables: dict[tuple[str, str], Source]
    """By the names of an op and of the handle that it takes. An earlier optimizer of the same
    step may have changed a variable, so one variable can have several sources."""
    batch: Any
    """What the step was given, with tensors for leaves."""
    input_names: dict[str, str]
    """What the user calls each tensor of the batch, by the tensor's name."""
    compiled: bool

    def floats_of_the_batch(self) -> list[Source]:
        def is_given(source: Source) -> bool:
            return source.key in self.input_names or source.tensor.op.type.startswith(ITERATORS)

        return [each for each in self.sources if is_given(each) and each.spec.dtype.is_floating]


def make(graph: Graph, checked: Sequence[object], weights: Sequence[Variable]) -> ReplayPlan:
    """The plan for those `checked` values that are tensors of `graph`."""
    names = origins.variable_names(variables.used_by(graph), weights)
    nested = in_v1_control_flow(graph)
    # A weight is kept whole if it is to be saved, or if XLA goes through all of it anyway.
    whole = weights if in_xla() or options.current().save_findings else ()
    tables = _gathered_tables(graph, {key for each in whole for key in variables.identities(each)})
    tables = {op: table for op, table in tables.items() if op not in nested}
    ops, uses = _behind([value for value in checked if graphs.is_in(graph, value)], nested, tables)
    by_key: dict[str, Source] = {}
    for op, handle, key in uses:
        if key not in by_key:
            identity = id(graphs.outermost(handle))
            name = names.get(identity) or handle.op.name
            by_key[key] = Source(key, _first_value(op, handle, nested), name, identity)

    batch, input_names = origins.batch_of(graph)
    members = set(ops)
    tensors = [leaf for leaf in tf.nest.flatten(batch) if graphs.is_in(graph, leaf)]
    tensors += [t for op in ops if op not in nested for t in _results(op, members, nested)]
    for tensor in filter(_can_be_kept, tensors):
        name = tensor.op.name if tensor.op.type in REFERENCE_VARIABLES else None
        by_key[tensor.name] = Source(tensor.name, tensor, name, id(tensor.op))
    for op in filter(tables.__contains__, ops):
        name = names.get(tables[op]) or _table_of(op).op.name
        by_key[op.outputs[0].name] = Source(op.outputs[0].name, op.outputs[0], name, 0, False)
    by_use = {(op.name, handle.name): by_key[key] for op, handle, key in uses}
    return ReplayPlan(ops, list(by_key.values()), by_use, batch, input_names, in_xla())


def is_repeatable(op: Op) -> bool:
    """Whether the replay gets the same results from it as the step did."""
    if graphs.has_body(op):
        inner = (inner_op for body in graphs.bodies(op) for inner_op in body.get_operations())
        return all(inner_op.type in FEEDS or is_repeatable(inner_op) for inner_op in inner)
    if op.type in FEEDS or "PyFunc" in op.type:
        return False
    simulated = op.type.startswith(("TensorArray", "Stack")) or op.type in variables.READS
    simulated |= op.type.startswith("Assign") and op.type.endswith("VariableOp")
    return simulated or op.type in _WITHOUT_EFFECT or not graphs.is_stateful(op)


def in_v1_control_flow(graph: Graph) -> set[Op]:
    """The ops in a branch or a loop. Reading one from outside would keep the update from running.

    TensorFlow's own record of this leaves out the gradient of a cond, so the nesting is counted.
    """
    ops = [] if graph.building_function else graph.get_operations()
    if not any(op.type in _NESTING for op in ops):
        return set()
    depth: dict[Op, int] = {}
    for op in ops:
        before = [tensor.op for tensor in op.inputs]
        ends_cond = op.type in _MERGES and not before[0].type.endswith("Enter")
        deepest = max((depth.get(earlier, 0) for earlier in before + op.control_inputs), default=0)
        depth[op] = max(0, deepest + _NESTING.get(op.type, 0) - ends_cond)
    return {op for op in ops if depth[op]}


def _gathered_tables(graph: Graph, apart_from: set[int]) -> dict[Op, int]:
    """The ops that gather from a large variable, with its identity. Only those rows are kept."""
    found = {}
    for op in graph.get_operations():
        table = _table_of(op) if op.type in GATHERS else None
        if table is None or (in_xla() and not op.outputs[0].shape.is_fully_defined()):
            continue
        is_reference = table.op.type in REFERENCE_VARIABLES
        if is_reference or _is_variable(table):
            identity = id(table.op if is_reference else graphs.outermost(table))
            if variables.is_large(variables.spec(table) or table) and identity not in apart_from:
                found[op] = identity
    return found


def _table_of(gather: Op) -> Tensor:
    table = gather.inputs[0]
    while table.op.type in ("Identity", "ReadVariableOp"):
        table = table.op.inputs[0]
    return table


def _behind(
    tensors: list[Tensor], nested: set[Op], tables: Container[Op]
) -> tuple[list[Op], list[tuple[Op, Handle, str]]]:
    """The ops that `tensors` need, and the key of the source for each use of a variable."""
    found: set[Op] = set()
    uses = []
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op in found:
            continue
        found.add(op)
        for tensor in list(op.inputs)[op in tables :]:
            if _is_variable(tensor):
                earlier = _writers(tensor, before=op)
                own = since_last_update(earlier)
                uses.append((op, tensor, f"{tensor.name} after {len(earlier) - len(own)} writes"))
                pending += own
            else:
                pending.append(tensor.op)
        if op in nested:  # a v1 loop drives its constants by control edges, and fills stacks
            pending += [
                earlier for earlier in op.control_inputs if earlier.type != "ControlTrigger"
            ]
        if op.type == "StackV2":
            pending += _downstream_pushes(op)
    return sorted(found, key=graphs.index_of), sorted(uses, key=lambda u: graphs.index_of(u[0]))


def _downstream_pushes(op: Op) -> list[Op]:
    users = [user for output in op.outputs for user in output.consumers()]
    further = [push for user in users if user.type in _NESTING for push in _downstream_pushes(user)]
    return [user for user in users if user.type == "StackPushV2"] + further


def _is_variable(tensor: Tensor) -> bool:
    if tensor.dtype != tf.resource or tensor.op.type not in ("Placeholder", "VarHandleOp"):
        return False
    spec = variables.spec(tensor)
    return spec is not None and _is_plain(spec.dtype)


def _writers(handle: Handle, before: Op | None = None) -> list[Op]:
    """In a Session, only the fetches of a run decide which writers take part in it."""
    ops = variables.writers(handle) if handle.graph.building_function else []
    return [op for op in ops if before is None or graphs.index_of(op) < graphs.index_of(before)]


def since_last_update(writers: list[Op]) -> list[Op]:
    """Those of a variable's `writers` that come after the last one that an optimizer made."""
    for index in reversed(range(len(writers))):
        if origins.enclosing_calls(origins.UPDATE, writers[index]):
            return writers[index + 1 :]
    return writers


def _first_value(user: Op, handle: Handle, nested: set[Op]) -> Tensor:
    """What the variable held when `user`, the first op to take it, was about to run."""
    if user.type == "ReadVariableOp" and user not in nested:
        return user.outputs[0]
    later = _writers(handle)[len(_writers(handle, before=user)) :]
    return variables.read_before(handle, later[0]) if later else handle


def _results(op: Op, members: set[Op], nested: set[Op]) -> list[Tensor]:
    """Those of its outputs that must be kept, because a replay would not give them again."""
    if op.type.startswith(ITERATORS):
        return list(op.outputs)
    if op.type in _MERGES or op.type.endswith("Exit"):
        inner = op_order.upstream([op]) & nested
        repeatable = all(map(is_repeatable, inner))
    else:
        repeatable = is_repeatable(op) and all(_is_seen(tensor, members) for tensor in op.inputs)
    if repeatable or (
        op.type == "Placeholder" and graphs.is_eager(graphs.outermost(op.outputs[0]))
    ):
        return []
    if not graphs.has_body(op):
        return [output for output in op.outputs if not members.isdisjoint(output.consumers())]
    # What a function hands to its own gradient can be all of its activations, so is left alone.
    return [output for output in op.outputs if not all(map(graphs.has_body, output.consumers()))]


def _is_seen(tensor: Tensor, members: set[Op]) -> bool:
    """False for an input that is neither kept nor computed, such as an element of a dataset."""
    is_source = tensor.op.type in FEEDS or tensor.op.type.startswith(ITERATORS)
    return tensor.op not in members or not is_source or _is_plain(tensor.dtype.base_dtype)


def _can_be_kept(tensor: Tensor) -> bool:
    is_reference = graphs.is_reference(tensor) and tensor.op.type not in REFERENCE_VARIABLES
    if in_xla() and not tensor.shape.is_fully_defined() and _may_change_shape(tensor):
        return False
    return _is_plain(tensor.dtype.base_dtype) and not is_reference


def _may_change_shape(tensor: Tensor) -> bool:
    """Whether its size may depend on the data. XLA cannot copy such a tensor into a vector."""
    sizing = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression", "Range", "ListDiff")
    return any(op.type.startswith(sizing) for op in op_order.upstream([tensor.op]))


def _is_plain(dtype: tf.DType) -> bool:
    text = dtype == tf.string and not in_xla()
    return dtype.is_floating or dtype.is_integer or dtype == tf.bool or text
