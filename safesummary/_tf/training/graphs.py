"""Reading a graph op by op, and adding ops that leave no other mark."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator

from tensorflow.compat import v1
from tensorflow.compat import v2 as tf
from tensorflow.python.framework import function_def_to_graph
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import nest

from ..context import in_session_graph, state_of
from ..types import Graph, Op, Tensor

_BODIES = {
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("else_branch", "then_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
}


class _Cache:
    """What is slow to ask of a graph, by the name of the op, the input or the function."""

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}
        self.outer_tensors: dict[str, Tensor | None] = {}
        self.rebuilt_functions: dict[str, Graph] = {}
        self.own: list[range] = []
        """The positions of the ops that watch has added."""


def size(graph: Graph) -> int:
    """How many ops it has, which is the index of its next one in `get_operations()`."""
    return graph.num_operations() if hasattr(graph, "num_operations") else len(graph._nodes_by_id)


def index_of(op: Op) -> int:
    """Its index in `get_operations()`."""
    known = state_of(op.graph, _Cache).positions
    if op.name not in known:
        new = op.graph.get_operations()[len(known) :]
        known.update((made.name, index) for index, made in enumerate(new, len(known)))
    return known[op.name]


def downstream(tensors: Iterable[Tensor], short_of: Iterable[Tensor] = ()) -> set[Op]:
    """The ops that read `tensors` or their results, other than by way of those in `short_of`."""
    cut = {tensor.name for tensor in short_of}
    found: set[Op] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        for op in () if tensor.name in cut else set(tensor.consumers()) - found:
            found.add(op)
            pending += op.outputs
    return found


def replace_input(op: Op, index: int, tensor: Tensor) -> None:
    op._update_input(index, tensor)


def replace_control_inputs(op: Op, earlier: list[Op]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(earlier)


def is_in_v1_loop(op: Op) -> bool:
    return control_flow_util.IsInWhileLoop(op)


def is_stateful(op: Op) -> bool:
    return op.op_def.is_stateful


def has_body(op: Op) -> bool:
    """Whether it calls a function, as a nested `tf.function`, a cond and a loop do."""
    return op.type in _BODIES


def is_branch(op: Op) -> bool:
    return op.type.endswith(("If", "Case")) and has_body(op)


def bodies(op: Op) -> list[Graph]:
    """A loop's condition and body, the branches in the order of their index, or the function."""
    attributes = tf.nest.flatten([op.get_attr(name) for name in _BODIES.get(op.type, ())])
    return [_graph_of(op.graph, function.name) for function in attributes]


def all_ops(op: Op) -> Iterator[Op]:
    """It, and the ops in its bodies at any depth."""
    yield op
    for body in bodies(op):
        for inner in body.get_operations():
            yield from all_ops(inner)


def _graph_of(caller: Graph, name: str) -> Graph:
    function = caller._get_function(name)
    while function is None and getattr(caller, "outer_graph", None) is not None:
        caller = caller.outer_graph
        function = caller._get_function(name)
    graph = getattr(function, "graph", None)
    if graph is None:  # a `Defun` keeps only its definition
        rebuilt = state_of(caller, _Cache).rebuilt_functions
        if name not in rebuilt:
            definition = getattr(function, "cached_definition", None) or function.definition
            with caller.as_default():
                rebuilt[name] = function_def_to_graph.function_def_to_graph(definition)
        return rebuilt[name]
    return graph


def outermost(tensor: Tensor) -> Tensor:
    """What a function's input stands for, if the function captured it: often an eager tensor."""
    while not is_eager(tensor) and tensor.op.type == "Placeholder":
        graph = tensor.graph
        known = state_of(graph, _Cache).outer_tensors
        if tensor.name not in known:
            known[tensor.name] = None
            known.update((inner.name, outer) for outer, inner in getattr(graph, "captures", ()))
        if not tf.is_tensor(known[tensor.name]):
            break
        tensor = known[tensor.name]
    return tensor


def is_eager(tensor: Tensor) -> bool:
    return hasattr(tensor, "_numpy")


def is_in(graph: Graph, value: Any) -> bool:
    """Whether `value` is a tensor of `graph`."""
    return isinstance(value, tf.Tensor) and not is_eager(value) and value.graph is graph


def arguments(graph: Graph) -> Any:
    """A function's arguments, with its placeholders in the place of their specs."""
    args, kwargs = getattr(graph, "structured_input_signature", None) or ((), {})
    placeholders = (tensor for tensor in graph.inputs if not is_eager(tensor))

    def fill(leaf: object) -> object:
        if not isinstance(leaf, tf.TypeSpec):
            return leaf
        if type(leaf).__name__ == "VariableSpec":  # its handle is captured, and is no data
            return None
        parts = [next(placeholders) for _ in tf.nest.flatten(leaf, expand_composites=True)]
        return parts[0] if isinstance(leaf, tf.TensorSpec) else parts

    return tf.nest.map_structure(fill, (*args, kwargs) if kwargs else tuple(args))


def argument_name(placeholder: Tensor) -> str:
    attributes = placeholder.op.node_def.attr
    given = "_user_specified_name" in attributes and attributes["_user_specified_name"].s.decode()
    return given or placeholder.op.name


def is_reference(tensor: Tensor) -> bool:
    return tensor.dtype._is_ref_dtype


def in_v1_control_flow() -> bool:
    return v1.get_default_graph()._get_control_flow_context() is not None


@contextlib.contextmanager
def making_own_ops() -> Iterator[None]:
    """Notes which ops are ours. TensorFlow 1 seeds a random op with the graph's op counter, so
    they must not move that."""
    if tf.executing_eagerly():
        yield
        return
    graph = v1.get_default_graph()
    start = size(graph)
    counter = graph._next_id_counter if tf.version.VERSION.startswith("1.") else None
    if counter is not None:
        graph._next_id_counter = min(graph._nodes_by_id, default=0) - (1 << 32)
    try:
        yield
    finally:
        state_of(graph, _Cache).own.append(range(start, size(graph)))
        if counter is not None:
            graph._next_id_counter = counter


@contextlib.contextmanager
def hiding_own_ops(graph: Graph) -> Iterator[None]:
    own = {index for positions in state_of(graph, _Cache).own for index in positions}
    shown = [op for index, op in enumerate(graph.get_operations()) if index not in own]
    graph.get_operations = lambda: shown
    try:
        yield
    finally:
        del graph.get_operations


def cond(predicate: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A v2 cond would start the eager runtime before a Session's ConfigProto has been seen."""
    if not in_session_graph():
        return tf.cond(predicate, then, otherwise)
    enabled = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        return v1.cond(predicate, then, otherwise, strict=True)
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = enabled


def once_for_all_replicas(action: Callable[[], None]) -> None:
    """Runs `action` once all replicas have got here, or in each if they never wait for another."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and strategy.extended._use_merge_call():
        tf.distribute.get_replica_context().merge_call(lambda _: action())
    else:
        action()


def flat_feeds(feed_dict: dict[object, object]) -> dict[str, Tensor]:
    """A Session's dense feeds by the name of the tensor. Its keys may be nested."""
    feeds = nest.flatten_dict_items(feed_dict).items()
    named = ((getattr(key, "name", key), value) for key, value in feeds)
    return {name: value for name, value in named if isinstance(name, str)}


def local(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors as the graph being built has them: a branch has stand-ins for outer ones."""
    graph = v1.get_default_graph()
    return [graph.capture(tensor) for tensor in tensors] if graph.building_function else tensors
