"""Stand-ins for variables, v1 stacks and v1 tensor arrays. A replay never touches the real ones."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from ..._tf import tf
from ..._tf.types import Op, Tensor
from .values import UNKNOWN, Value

Apply = Callable[..., Value]
"""Takes a function of tensors and its arguments as values, and follows NaN through it."""

_FLOW = UNKNOWN
"""What a tensor array passes along only to order its ops."""
_ASSIGNMENTS = {"AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}
_SCATTERS = {
    "ResourceScatterUpdate": tf.tensor_scatter_nd_update,
    "ResourceScatterAdd": tf.tensor_scatter_nd_add,
    "ResourceScatterSub": tf.tensor_scatter_nd_sub,
}


def _scatter(kind: str, table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    places = indices if "Nd" in kind else indices[..., None]
    return _SCATTERS[kind.replace("Nd", "")](table, places, rows)


class Cell:
    """A variable."""

    def __init__(self, value: Value, name: str) -> None:
        self.value = value
        self.name = name

    def run(self, op: Op, inputs: Sequence[Value], apply: Apply) -> list[Value]:
        if op.type == "ReadVariableOp":
            return [self.value]
        if op.type == "VariableShape":
            return [apply(lambda x: tf.shape(x, op.outputs[0].dtype), self.value)]
        if op.type == "ResourceGather":
            batch_dims = op.get_attr("batch_dims")
            return [apply(lambda *x: tf.gather(*x, batch_dims=batch_dims), self.value, inputs[1])]
        if op.type == "ResourceGatherNd":
            return [apply(tf.gather_nd, self.value, inputs[1])]
        if op.type.replace("Nd", "") in _SCATTERS:
            self.value = apply(functools.partial(_scatter, op.type), self.value, *inputs[1:])
        elif op.type in _ASSIGNMENTS:
            self.value = apply(_ASSIGNMENTS[op.type], self.value, inputs[1])
        else:
            self.value = inputs[1] if op.type == "AssignVariableOp" else UNKNOWN
        return [UNKNOWN] * len(op.outputs)


class Stack:
    def __init__(self) -> None:
        self._items: list[Value] = []

    def run(self, op: Op, inputs: Sequence[Value], apply: Apply) -> list[Value]:
        if op.type == "StackPushV2":
            self._items.append(inputs[1])
            return [inputs[1]]
        return [self._items.pop() if self._items else UNKNOWN]


class TensorArray:
    def __init__(self, size: int, forward: TensorArray | None = None) -> None:
        """An array of gradients sums what is written to it, and is 0 where nothing was."""
        self._size = size
        self._forward = forward
        self._items: dict[int, Value] = {}
        self._gradients: dict[bytes, TensorArray] = {}

    def run(self, op: Op, inputs: Sequence[Value], apply: Apply) -> list[Value]:
        action = op.type[len("TensorArray") : -len("V3")]
        if action == "Grad":
            gradient = TensorArray(self._size, self)
            return [Value(self._gradients.setdefault(op.get_attr("source"), gradient)), _FLOW]
        if action == "Size":
            return [Value(tf.constant(self._size))]
        indices = inputs[1].tensor.numpy().tolist()
        if action == "Read":
            return [self._read(indices, apply)]
        if action == "Gather":
            return [apply(lambda *x: tf.stack(x), *(self._read(n, apply) for n in indices))]
        if action == "Write":
            self._write(indices, inputs[2], apply)
        elif action == "Scatter":
            for row, index in enumerate(indices):
                self._write(index, apply(lambda x: x[row], inputs[2]), apply)  # noqa: B023
        else:
            raise NotImplementedError(op.type)
        return [_FLOW]

    def _read(self, index: int, apply: Apply) -> Value:
        if index in self._items or self._forward is None:
            return self._items.get(index, UNKNOWN)
        return apply(tf.zeros_like, self._forward._read(index, apply)._replace(lineage=None))

    def _write(self, index: int, value: Value, apply: Apply) -> None:
        adds = self._forward is not None and index in self._items
        self._items[index] = apply(tf.add, self._items[index], value) if adds else value
        self._size = max(self._size, index + 1)


def create(op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    """The results of an op that makes a stack or a tensor array, and None for any other."""
    if op.type == "StackV2":
        return [Value(Stack())]
    if op.type == "TensorArrayV3":
        return [Value(TensorArray(int(inputs[0].tensor))), _FLOW]
    return None


def is_resource(value: Any) -> bool:
    return isinstance(value, (Cell, Stack, TensorArray))
