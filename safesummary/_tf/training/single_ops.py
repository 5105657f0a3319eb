"""Runs one op by itself, and follows the ops that a program runs eagerly."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any, Callable, Sequence

from tensorflow.compat import v1
from tensorflow.compat import v2 as tf
from tensorflow.core.framework import tensor_shape_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from ..types import Graph, Op, Tensor

Attributes = Sequence[Any]
"""Names and values in turn, as eager execution takes them."""
Listener = Callable[..., None]
"""Takes an op's type, inputs, attributes and outputs, and further keywords."""


def attributes(op: Op) -> Attributes:
    names = (name for name in op.node_def.attr if not name.startswith("_"))
    return tuple(part for name in names for part in (name, _for_eager(op.get_attr(name))))


def run(kind: str, attrs: Attributes, outputs: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    given = [pair for pair in zip(attrs[::2], attrs[1::2]) if pair[1] is not None]
    flat = tuple(part for pair in given for part in pair)
    return execute.execute(kind.encode(), outputs, list(inputs), flat, context.context()) or []


def constant(op: Op) -> Tensor:
    return tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)


def compiled(op: Op) -> Callable[..., list[Tensor]]:
    """The op alone, as a function that XLA compiles."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}

    def copy(*tensors: Tensor) -> list[Tensor]:
        return v1.get_default_graph().create_op(op.type, tensors, attrs=attrs).outputs

    function = tf.function(copy, jit_compile=True, autograph=False)
    return lambda *inputs: function.get_concrete_function(*inputs)(*inputs)


def listen(listener: Listener) -> None:
    """Has `listener` called after each op that this thread runs."""
    sys.modules["tensorflow.python.framework.op_callbacks"].add_op_callback(listener)


def stop_listening(listener: Listener) -> None:
    sys.modules["tensorflow.python.framework.op_callbacks"].remove_op_callback(listener)


number: Callable[[Tensor], int] = operator.attrgetter("_id")
"""Unlike `id`, an eager tensor's number is not given to another once this one is freed."""


def numbers(values: Sequence[object]) -> list[int]:
    """The `number` of each value that is an eager tensor."""
    return [value._id for value in values if hasattr(value, "_id")]


def is_persistent(tape: tf.GradientTape) -> bool:
    return getattr(tape, "_persistent", False)


def size_in_bytes(tensor: Tensor) -> int:
    """That of an eager tensor. A string or a handle counts as a pointer."""
    return tensor._num_elements() * (tensor.dtype.size or 8)


@functools.lru_cache(maxsize=4096)
def is_repeatable(kind: str) -> bool:
    """Whether it is an op, not a function, and its results depend on its inputs alone."""
    definition = op_def_registry.get(kind)
    return definition is not None and not definition.is_stateful and "PyFunc" not in kind


def running_function(name: str) -> Graph | None:
    """For a listener: the graph of the `tf.function` that has just run under this name."""
    frame: Any = sys._getframe()
    while op_def_registry.get(name) is None and frame is not None:
        caller = frame.f_locals.get("self") if "call" in frame.f_code.co_name else None
        if type(caller).__name__ in ("AtomicFunction", "_EagerDefinedFunction"):
            return caller.graph  # type: ignore[union-attr]
        frame = frame.f_back
    return None


def _for_eager(attribute: object) -> object:
    if isinstance(attribute, list):
        return [_for_eager(item) for item in attribute]
    if isinstance(attribute, tensor_shape_pb2.TensorShapeProto):
        return execute.make_shape(attribute, "shape")
    return getattr(attribute, "as_datatype_enum", attribute)
