"""Reading a graph op by op, running one op again, and adding ops that leave no other mark."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Container, Iterable, Iterator, Sequence

from tensorflow.compat import v1
from tensorflow.compat import v2 as tf
from tensorflow.core.framework import tensor_shape_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.util import nest

from .context import _LIBRARY_FILE, _PACKAGE, in_session_graph, in_xla
from .types import DType, Graph, Op, Tensor

Variable = Tensor

_DEMO = os.path.join(_PACKAGE, "_cli", "demo")
"""The one part of this package that plays the user."""


def size(graph: Graph) -> int:
    """How many ops it has, which is the index of its next one in `get_operations()`."""
    return graph.num_operations() if hasattr(graph, "num_operations") else len(graph._nodes_by_id)


def upstream(ops: Iterable[Op], fed: Container[str] = (), control: bool = False) -> set[Op]:
    """`ops` and all that they read, short of the tensors named in `fed`."""
    found, pending = set(), list(ops)
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs if not fed or tensor.name not in fed]
            pending += op.control_inputs if control else []
    return found


def is_stateful(op: Op) -> bool:
    return op.op_def.is_stateful


def has_body(op: Op) -> bool:
    """Whether it calls a function, as a nested `tf.function`, a cond and a loop do."""
    return any(attr.type in ("func", "list(func)") for attr in op.op_def.attr)


def is_reference(tensor: Tensor) -> bool:
    return tensor.dtype._is_ref_dtype


def in_v1_control_flow() -> bool:
    return v1.get_default_graph()._get_control_flow_context() is not None


def differentiated_by_v1(op: Op) -> Op | None:
    """The op whose gradient `tf.gradients` was building when it made `op`."""
    return getattr(op, "_original_op", None)


def user_frame(op: Op) -> tuple[str, int] | None:
    """The file and line of the innermost caller outside the libraries when `op` was made."""
    for frame in reversed(list(op.traceback or ())):
        file, line = frame[0], frame[1]
        if (file.startswith(_DEMO) or not file.startswith(_PACKAGE)) and not _LIBRARY_FILE.search(
            file
        ):
            return file, line
    return None


def run_again(op: Op, inputs: Sequence[Tensor], jit: bool) -> list[Tensor]:
    """Runs a stateless op of some graph on eager `inputs`."""
    if op.type == "Const":
        return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
    names = [name for name in op.node_def.attr if not name.startswith("_")]
    if jit:

        def copy(*tensors: Tensor) -> list[Tensor]:
            attrs = {name: op.node_def.attr[name] for name in names}
            return v1.get_default_graph().create_op(op.type, tensors, attrs=attrs).outputs

        return tf.function(copy, jit_compile=True, autograph=False)(*inputs)
    flat = tuple(part for name in names for part in (name, _for_eager(op.get_attr(name))))
    return execute.execute(op.type.encode(), len(op.outputs), inputs, flat, context.context())


def _for_eager(attribute: object) -> object:
    if isinstance(attribute, list):
        return [_for_eager(item) for item in attribute]
    if isinstance(attribute, tensor_shape_pb2.TensorShapeProto):
        return execute.make_shape(attribute, "shape")
    return getattr(attribute, "as_datatype_enum", attribute)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """TensorFlow 1 seeds a random op with the graph's op counter, so our ops must not move it."""
    graph = v1.get_default_graph()
    if not tf.version.VERSION.startswith("1."):
        yield
        return
    counter, graph._next_id_counter = graph._next_id_counter, min(graph._nodes_by_id) - (1 << 32)
    try:
        yield
    finally:
        graph._next_id_counter = counter


def rarely(
    predicate: Tensor, body: Callable[[], list[Tensor]], otherwise: list[Tensor]
) -> list[Tensor]:
    """`body()` if `predicate`, at next to no cost if not."""
    if in_xla():
        # XLA copies every variable that one branch of a cond assigns. A loop updates in place.
        loop = tf.while_loop(
            lambda go, *_: go, lambda *_: [tf.constant(False), *body()], [predicate, *otherwise]
        )
        return list(loop[1:])
    if not in_session_graph():
        return tf.cond(predicate, body, lambda: otherwise)
    # A v2 cond would start the eager runtime before the program's ConfigProto has been seen.
    enabled, control_flow_util.ENABLE_CONTROL_FLOW_V2 = (
        control_flow_util.ENABLE_CONTROL_FLOW_V2,
        False,
    )
    try:
        return v1.cond(predicate, body, lambda: otherwise, strict=True)
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = enabled


def zeros_variable(length: int | None, dtype: DType, device: str) -> Variable:
    """A vector that no strategy, model or checkpoint sees. With None it takes any length."""
    with tf.init_scope(), tf.device(None), tf.device(device):
        return resource_variable_ops.ResourceVariable(
            tf.zeros([length or 0], dtype), trainable=False, name="safesummary", shape=[length]
        )


def is_ours(variable: Variable) -> bool:
    return variable.name.endswith("safesummary:0")


def variable_read_by(op: Op) -> Variable | None:
    """The variable behind the first input of an op in a function."""
    handles = [outer for outer, inner in getattr(op.graph, "captures", ()) if inner is op.inputs[0]]
    for variable in getattr(op.graph, "variables", ()):
        for part in getattr(variable, "values", [variable]):
            if any(part.handle is handle for handle in handles):
                return variable
    return None


def flat_feeds(feed_dict: dict[object, object]) -> dict[str, Tensor]:
    """A Session's dense feeds by the name of the tensor. Its keys may be nested."""
    feeds = nest.flatten_dict_items(feed_dict).items()
    named = ((getattr(key, "name", key), value) for key, value in feeds)
    return {name: value for name, value in named if isinstance(name, str)}


def local(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors as the graph being built has them: a branch has stand-ins for outer ones."""
    graph = v1.get_default_graph()
    return [graph.capture(each) for each in tensors] if graph.building_function else tensors
