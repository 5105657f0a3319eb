"""Around the call of a Keras layer, and around Keras' unpacking of a batch."""

from __future__ import annotations

from typing import Any, Callable

from ..._core import options
from ..._tf import tf, without_op_callbacks
from ..._tf.training.variables import Layer
from ..guarding import warn_on_error
from ..replay import origins
from ..step import forward_state


def call(stock: Callable[..., Any], layer: Layer, *args: Any, **kwargs: Any) -> Any:
    if options.current().bad_update != "apply" and tf.executing_eagerly():
        with warn_on_error("cannot put back a layer's state"), without_op_callbacks():
            forward_state.before_layer(layer)
    with origins.calling(layer):
        return stock(layer, *args, **kwargs)


def unpack_batch(stock: Callable[..., Any], data: Any) -> Any:
    parts = stock(data)
    origins.note_fit_batch(data, list(zip(("x", "y", "sample_weight"), parts)))
    return parts
