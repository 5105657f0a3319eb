"""A finished measurement, and its form as an event."""

from __future__ import annotations

import functools
from typing import NamedTuple, Union

import numpy as np

from .._core.ledger import Tally
from .._core.options import Options
from .._tf import tf, v1
from .._tf.types import Proto

Payload = Union[np.ndarray, np.generic, bytes]
"""Numbers, or a serialized `TensorProto`."""


class Series(NamedTuple):
    """What is known of a summary when it is called or traced."""

    tag: str
    metadata: bytes
    options: Options
    remedy: str = "logged it anyway"
    """What becomes of its non-finite values, for the warning."""
    masked: bool = False
    """Whether its payload is left out if nothing in it is finite."""
    replica: int = 0
    shows_last: bool = False
    """Whether a masked payload is written after all once the series stays non-finite."""


class Record(NamedTuple):
    series: Series
    step: int | None
    time: float
    tally: Tally | None
    """None for a summary that holds no numbers."""
    payload: Payload | None
    """None if the program has written the summary itself."""


@functools.lru_cache(maxsize=1024)
def metadata(plugin: str, description: str | None = None, content: bytes = b"") -> bytes:
    message = v1.SummaryMetadata(summary_description=description)
    message.plugin_data.plugin_name = plugin
    message.plugin_data.content = content
    return message.SerializeToString()


def event(tag: str, about: bytes, payload: Payload, step: int | None, time: float) -> bytes:
    """The event that stock's writer makes. Call it under `ledger.lock`: it reuses its protos."""
    if isinstance(payload, bytes):
        message, tensor = _template.__wrapped__(tag, about, None, ())
        tensor.ParseFromString(payload)
    else:
        message, tensor = _template(tag, about, payload.dtype, payload.shape)
        if payload.size:
            tensor.tensor_content = payload.tobytes()
    message.wall_time, message.step = time, step or 0
    return message.SerializeToString()


@functools.lru_cache(maxsize=8192)
def _template(tag: str, about: bytes, dtype: object, shape: tuple[int, ...]) -> tuple[Proto, Proto]:
    message = v1.Event()
    value = message.summary.value.add(tag=tag)
    if about:
        value.metadata.MergeFromString(about)
    value.tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    if dtype is not None:
        value.tensor.dtype = tf.as_dtype(dtype).as_datatype_enum
    return message, value.tensor
