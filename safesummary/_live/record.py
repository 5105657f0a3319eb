"""A finished measurement, and its form as an event."""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence, Union

import numpy as np

from .._core import tags
from .._core.ledger import Tally
from .._core.options import Options
from .._tf import tf, v1
from .._tf.summaries import TensorProto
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
    can_wait: bool = False
    """Whether a finite record waits for a flush that the program causes."""
    counts_from: int = 0
    """The step that it gives to the program's first, for the roll-up."""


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


def event(tag: str, metadata: bytes, payload: Payload, step: int | None, time: float) -> bytes:
    """The event that stock's writer makes. Serialized protos merge when they are joined."""
    if isinstance(payload, bytes):
        return _stamp(step, time) + _body(tag, metadata, TensorProto.FromString(payload))
    before, after = _around(tag, metadata, payload.dtype, payload.shape)
    return _stamp(step, time) + before + payload.tobytes() + after


def clean_fraction(tag: str, step: int | None, time: float) -> bytes:
    return _stamp(step, time) + _zero(tag)


def finite_scalar_events(
    scalars: Sequence[tuple[Series, int, np.float32]], time: float
) -> list[tuple[bytes, ...]]:
    """For each series, step and value: its `event`, and any `clean_fraction` beside it."""
    made: list[tuple[bytes, ...]] = []
    for series, step, value in scalars:
        if not series.replica:
            stamp = _stamp(step, time)
            before, after, zero = _scalar_parts(series.tag, series.metadata)
            own = b"".join((stamp, before, value.tobytes(), after))
            made.append((own, stamp + zero) if series.options.fraction == "always" else (own,))
    return made


@functools.lru_cache(maxsize=8192)
def _scalar_parts(tag: str, metadata: bytes) -> tuple[bytes, bytes, bytes]:
    return (*_around(tag, metadata, np.dtype(np.float32), ()), _zero(tag))


@functools.lru_cache(maxsize=4)
def _stamp(step: int | None, time: float) -> bytes:
    return v1.Event(wall_time=time, step=step).SerializeToString()


def _body(tag: str, metadata: bytes, tensor: Proto) -> bytes:
    message = v1.Event()
    value = message.summary.value.add(tag=tag, tensor=tensor)
    if metadata:
        value.metadata.MergeFromString(metadata)
    return message.SerializeToString()


@functools.lru_cache(maxsize=8192)
def _around(
    tag: str, metadata: bytes, dtype: np.dtype, shape: tuple[int, ...]
) -> tuple[bytes, bytes]:
    """What stands before and after the numbers. No text holds the byte that marks their place."""
    mark = b"\xff" * (dtype.itemsize * int(np.prod(shape)))
    tensor = TensorProto(
        dtype=tf.as_dtype(dtype).as_datatype_enum,
        tensor_shape=tf.TensorShape(shape).as_proto(),
        tensor_content=mark,
    )
    body = _body(tag, metadata, tensor)
    start = body.index(mark)
    return body[:start], body[start + len(mark) :]


@functools.lru_cache(maxsize=8192)
def _zero(tag: str) -> bytes:
    return event(tags.companion(tag, tags.FRACTION), metadata("scalars"), np.float32(0), 0, 0.0)
