"""Variables of our own, which no strategy, model or checkpoint sees."""

from __future__ import annotations

import weakref

from tensorflow.compat import v2 as tf
from tensorflow.python.ops import resource_variable_ops

from . import executors
from .types import DType, Tensor, TensorLike

_by_handle: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()


def create(value: TensorLike, device: str, resizable: bool = False) -> tf.Variable:
    """A `resizable` one is a vector of any length."""
    with tf.init_scope(), executors.synchronously(), tf.device(None), tf.device(device):
        variable = resource_variable_ops.ResourceVariable(
            value, trainable=False, name="safesummary", shape=[None] if resizable else None
        )
    _by_handle[id(variable.handle)] = variable
    return variable


def is_ours(variable: tf.Variable) -> bool:
    return variable.name.endswith("safesummary:0")


def is_our_handle(handle: Tensor) -> bool:
    return id(handle) in _by_handle


def read(handle: Tensor, dtype: DType) -> Tensor:
    return resource_variable_ops.read_variable_op(handle, dtype)
