"""What encloses the code being built, and which tensors it can use."""

from __future__ import annotations

import traceback

from tensorflow.compat import v1
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops, control_flow_util

from .calls import enclosing_graphs
from .types import Graph, Tensor, TensorLike


def bring_out(tensor: Tensor, otherwise: TensorLike) -> Tensor | None:
    """`tensor` as the code being built can use it, or None if it cannot.

    From a branch of a v1 `cond` it comes as `otherwise` in the runs that take the other branch.
    """
    graph = ops.get_default_graph()
    around = graph
    if tensor.graph.building_function:
        while around is not None and around is not tensor.graph:
            around = getattr(around, "outer_graph", None)
        return None if around is None else tensor
    here = graph._get_control_flow_context()
    context = tensor.op._get_control_flow_context()
    if tensor.op.type in ("Exit", "RefExit"):
        context = context and context.outer_context
    while context is not None and not control_flow_util.IsContainingContext(here, context):
        if not context.IsCondContext() or context.GetWhileContext():
            return None
        with tensor.graph.as_default():
            untaken = control_flow_ops.switch(v1.constant(otherwise), context.pred)
            tensor, _ = control_flow_ops.merge([tensor, untaken[1 - context.branch]])
        context = context.outer_context
    return tensor


def in_dataset() -> bool:
    return is_dataset_function(ops.get_default_graph())


def is_dataset_function(graph: Graph) -> bool:
    """Whether it is that of a function of `tf.data`, such as that of `map`."""
    return graph.building_function and graph.name.startswith(("Dataset_", "tf_data_"))


def is_dataset_loop(graph: Graph) -> bool:
    """Whether it is the body of `for x in dataset`, which only the function around it can run."""
    return is_dataset_function(graph) and graph.name.endswith("scan_body")


def in_loop() -> bool:
    return any(type(graph).__name__.lstrip("_").startswith("While") for graph in enclosing_graphs())


def in_loop_condition() -> bool:
    """Also in a function that such a condition is calling."""
    graph = ops.get_default_graph()
    while graph.building_function and not is_loop_condition(graph):
        graph = graph.outer_graph
    return is_loop_condition(graph)


def is_loop_condition(graph: Graph) -> bool:
    return type(graph).__name__ == "WhileCondFuncGraph"


def in_vectorized_map() -> bool:
    """Its function is traced for one row, and only what leads to its result is then widened."""
    if v1.executing_eagerly():
        return False
    return any(frame.f_code.co_name == "_pfor_impl" for frame, _ in traceback.walk_stack(None))
