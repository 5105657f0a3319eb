"""Around the call of a Keras layer, and around Keras' unpacking of a batch."""

from __future__ import annotations

from typing import Any, Callable

from ..._tf.training.variables import Layer
from ..replay import origins


def call(stock: Callable[..., Any], layer: Layer, *args: Any, **kwargs: Any) -> Any:
    with origins.calling(layer):
        return stock(layer, *args, **kwargs)


def unpack_batch(stock: Callable[..., Any], data: Any) -> Any:
    parts = stock(data)
    origins.note_fit_batch(data, list(zip(("x", "y", "sample_weight"), parts)))
    return parts
