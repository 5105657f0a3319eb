"""The variables that a graph uses: who writes them, and what they held before that."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

from tensorflow.compat import v2 as tf
from tensorflow.python.framework import auto_control_deps, func_graph
from tensorflow.python.ops import resource_variable_ops

from .. import op_order, private_variables
from ..context import replica_id, state_of
from ..types import Graph, Op, Tensor
from . import graphs, single_ops

Variable = Any
"""A variable of TensorFlow or of Keras 3."""
Handle = Tensor
"""The tensor by which an op refers to a variable."""
Layer = Any

READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_PASSES_ON = frozenset(
    {"Identity", "Enter", "RefEnter", "Switch", "RefSwitch", "While", "StatelessWhile"}
)
_WRITES = ("Assign", "Resource", "Scatter", "RngReadAndSkip", "RngSkip", "Stateful")

_LARGE = 1 << 18
_SPARSE_ACCESS = ("ResourceGather", "ResourceScatter", "ResourceSparseApply")
"""One of these puts a variable into a mode for good, in which each whole read copies it."""


def is_variable(value: object) -> bool:
    return isinstance(unwrapped(value), tf.Variable)


def unwrapped(variable: Variable) -> Variable:
    """TensorFlow's own variable inside one of Keras 3, or one of Keras 2 that casts itself."""
    if _is_keras_3(variable):
        return variable._value
    return variable._variable if hasattr(type(variable), "true_dtype") else variable


def name_of(variable: Variable) -> str:
    return variable.path if _is_keras_3(variable) else variable.name.split(":")[0]


def _is_keras_3(variable: Variable) -> bool:
    # Asking a distributed variable for an attribute that it lacks reads its value.
    return not isinstance(variable, tf.Variable) and hasattr(variable, "path")


def size(variable: Variable | tf.TensorSpec) -> int:
    """How many values it has, or 0 if that can change."""
    return tf.TensorShape(variable.shape).num_elements() or 0


def is_large(variable: Variable | tf.TensorSpec) -> bool:
    """Of a large table, we read only the rows that a step touches."""
    return size(variable) > _LARGE


def parts_of(variable: Variable) -> list[Variable]:
    """TensorFlow's plain variables inside it: one for each replica."""
    own = unwrapped(variable)
    return list(own.values) if hasattr(type(own), "values") else [own]


def handles_of(variable: Variable) -> list[Handle]:
    """One for each replica, and none for a reference variable of TensorFlow 1."""
    return [part.handle for part in parts_of(variable) if hasattr(type(part), "handle")]


def local_handle(variable: Variable) -> Handle | None:
    """That of this replica."""
    handles = handles_of(variable)
    if len(handles) > 1:
        return handles[replica_id() % len(handles)]
    return handles[0] if handles else None


def identities(variable: Variable) -> list[int]:
    """Numbers by which the variable is known wherever a graph uses it."""
    return list(map(id, handles_of(variable))) or [id(variable.op)]


def untrained_of(layer: Layer) -> list[Variable]:
    """A layer's own variables that are not trained: statistics and seeds, but no metric's."""
    own = vars(layer)
    seeds = [generator.state for generator in own.get("_seed_generators", ())]
    state = own.get("_non_trainable_variables") or own.get("_non_trainable_weights") or ()
    return list(filter(is_variable, (*state, *seeds)))


def weights_of(layer: Layer) -> list[Variable]:
    """A layer's own trainable variables, frozen or not."""
    own = vars(layer)
    return list(own.get("_trainable_variables") or own.get("_trainable_weights") or ())


def used_by(graph: Graph) -> list[Variable]:
    if graph.building_function:
        watched = graph._watched_variables if isinstance(graph, func_graph.FuncGraph) else ()
        return [*watched, *_given_as_arguments(graph)]
    return graph.get_collection("variables") + graph.get_collection("local_variables")


class _Arguments(list):
    """Stand-ins for the variables that a function was given. It keeps only their handles."""


def _given_as_arguments(graph: Graph) -> list[Variable]:
    known = state_of(graph, _Arguments)
    for handle in [tensor for tensor in graph.inputs if graphs.is_eager(tensor)][len(known) :]:
        held = spec(handle) or tf.TensorSpec(None, tf.resource)
        stand_in = resource_variable_ops.BaseResourceVariable(True, held.shape, held.dtype, handle)
        known.append(stand_in)
    return known


def spec(handle: Tensor) -> tf.TensorSpec | None:
    """What a variable holds, or None if `handle` is a table's, an iterator's, or no handle."""
    if handle.dtype != tf.resource:
        return None
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    if data is None or len(data.shape_and_type) != 1:
        return None
    (held,) = data.shape_and_type
    return tf.TensorSpec(tf.TensorShape(held.shape), tf.as_dtype(held.dtype))


def handles_in(graph: Graph) -> list[Handle]:
    """The handles of the program's variables that a function has used so far."""
    late = set(map(id, getattr(graph, "deferred_internal_captures", ())))
    inputs = {id(tensor): tensor for tensor in (*graph.inputs, *graph.internal_captures)}
    own = (tensor for key, tensor in inputs.items() if key not in late)
    found = (tensor for tensor in own if spec(tensor) and not graphs.is_eager(tensor))
    return [
        tensor for tensor in found if not private_variables.is_our_handle(graphs.outermost(tensor))
    ]


def captured_in(graph: Graph, variable: Variable) -> list[Handle]:
    """What stands for a plain variable in a function, if that has used it."""
    inputs = (tensor for tensor in graph.internal_captures if tensor.dtype == tf.resource)
    return [tensor for tensor in inputs if graphs.outermost(tensor) is variable.handle]


def read(handle: Handle) -> Tensor:
    with tf.device(None):
        return private_variables.read(handle, spec(handle).dtype)  # type: ignore[union-attr]


def read_whole(variable: Variable) -> Tensor:
    """This replica's value. Eagerly it takes one op, where `read_value` takes two."""
    own = unwrapped(variable)
    handle = local_handle(own) if tf.executing_eagerly() else None
    return own.read_value() if handle is None else private_variables.read(handle, own.dtype)


def read_rows(variable: Variable, rows: Tensor) -> Tensor:
    """Reads them in the way that the program reads this table, since the other way copies it."""
    own = unwrapped(variable)
    return tf.gather(own if _is_accessed_sparsely(variable) else own.read_value(), rows)


def note_eager_op(kind: str, inputs: Sequence[Tensor], *_: object, **__: object) -> None:
    """An op callback, by which `read_rows` learns how an eager step uses a table."""
    if tf.compat.as_str(kind).startswith(_SPARSE_ACCESS):
        inputs[0]._safesummary_is_sparse = True


@contextlib.contextmanager
def noting_eager_ops() -> Iterator[None]:
    single_ops.listen(note_eager_op)
    try:
        yield
    finally:
        single_ops.stop_listening(note_eager_op)


def is_gathered_from(handle: Handle) -> bool:
    """Whether an eager op has read or written some of its rows."""
    return hasattr(handle, "_safesummary_is_sparse")


def _is_accessed_sparsely(variable: Variable) -> bool:
    handles = handles_of(variable)
    if not handles or any(map(is_gathered_from, handles)):
        return True
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function:
        own = set(map(id, handles))
        handles = [tensor for tensor in handles_in(graph) if id(graphs.outermost(tensor)) in own]
    return any(map(_has_sparse_use, handles))


def _has_sparse_use(handle: Handle) -> bool:
    return any(
        op.type.startswith(_SPARSE_ACCESS) or any(map(_has_sparse_use, _inside(op, index)))
        for op, index in _uses(handle)
    )


def assign(handle: Handle, value: Tensor) -> Op:
    with tf.device(None):
        return resource_variable_ops.assign_variable_op(handle, value)


def writers(handle: Handle, ignores: Callable[[Graph], bool] = lambda body: False) -> list[Op]:
    """The ops of its graph that may change the variable, in the order in which they were made.

    What is written in a branch, a loop or a function that it `ignores` does not count.
    """
    found = {op for op, index in _uses(handle) if _writes(op, index, ignores)}
    return sorted(found, key=graphs.index_of)


def writers_since(handle: Handle, start: int) -> list[Op]:
    """Its `writers` from the position `start` in the graph on."""
    return [op for op in writers(handle) if graphs.index_of(op) >= start]


def is_read_by(handle: Handle, ops: set[Op]) -> bool:
    """Whether one of `ops` takes the variable's value. In a body, that must reach a result."""
    uses = ((op, index) for op, index in _uses(handle) if op in ops)
    return any(
        any(map(reaches_a_result, _inside(op, index))) if graphs.has_body(op) else _reads(op)
        for op, index in uses
    )


def reaches_a_result(handle: Handle) -> bool:
    """Whether the results of the function that has this input depend on the variable's value."""
    graph = handle.graph
    own = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    # Differentiation appends all intermediate values to the outputs.
    count = None if graph.structured_outputs is None else sum(leaf is not None for leaf in own)
    results = (tensor.op for tensor in graph.outputs[:count] if tensor.dtype != tf.resource)
    return is_read_by(handle, op_order.upstream(results))


def _reads(op: Op) -> bool:
    return any(tensor.dtype != tf.resource for tensor in op.outputs)


def may_be_uninitialized(handle: Handle) -> bool:
    """Whether its first writer gives the variable its initial value, as in a first trace."""
    return any(
        op.type == "VarIsInitializedOp" or any(map(may_be_uninitialized, _inside(op, index)))
        for op, index in _uses(handle)
    )


def _uses(handle: Handle) -> Iterator[tuple[Op, int]]:
    for op in set(handle.consumers()):
        for index in (index for index, given in enumerate(op.inputs) if given is handle):
            yield op, index
            if op.type in _PASSES_ON:
                for output in [op.outputs[index]] if "While" in op.type else op.outputs:
                    yield from _uses(output)


def _writes(op: Op, index: int, ignores: Callable[[Graph], bool]) -> bool:
    if graphs.has_body(op):
        inner = (handle for handle in _inside(op, index) if not ignores(handle.graph))
        return any(writers(handle, ignores) for handle in inner)
    given = op.inputs[index]
    is_target = given.dtype == tf.resource or (index == 0 and graphs.is_reference(given))
    return is_target and op.type not in READS and op.type.startswith(_WRITES)


def _inside(op: Op, index: int) -> list[Tensor]:
    """What stands for this input in each body of `op`. A cond's first input chooses the branch."""
    return [body.inputs[index - graphs.is_branch(op)] for body in graphs.bodies(op)]


def run_before(early: Op, handles: Sequence[Handle], later: Sequence[Op]) -> None:
    """Makes the new op `early` see each variable as it was just before its writer in `later`.

    A function would order `early` after all the writers that were made before it.
    """
    _register_exemption()
    early._safesummary_exempt = True
    for handle, writer in zip(handles, later):
        ops = writers(handle)
        early._add_control_inputs(ops[: ops.index(writer)][-1:])
    for writer in set(later):
        writer._add_control_inputs([early])


def mark_as_written(graph: Graph) -> None:
    """Under XLA, when a trace has ended: makes a read after a branch or a loop see their writes.

    TensorFlow compiles a variable in as a constant if a shape may depend on it, and goes on reading
    that constant until a plain op has written the variable. So this assigns it its own value first.
    """
    for handle in handles_in(graph):
        for first in writers(handle)[:1]:
            if graphs.has_body(first) and not may_be_uninitialized(handle):
                first._add_control_inputs([assign(handle, read(handle))])


def read_before(handle: Handle, writer: Op) -> Tensor:
    value = read(handle)
    run_before(value.op, [handle], [writer])
    return value


@functools.lru_cache(maxsize=None)
def _register_exemption() -> None:
    def safesummary_exemption(op: Op, reads: Any, writes: Any) -> bool:
        if getattr(op, "_safesummary_exempt", False):
            reads.clear()
            writes.clear()
            reads.add(op.outputs[0])  # with no resource at all, it would join another chain
        return False

    auto_control_deps.register_acd_resource_resolver(safesummary_exemption)
