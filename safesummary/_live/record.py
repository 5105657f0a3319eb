"""Writes a TF2 summary and the `nonfinite/...` scalars beside it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import _tf
from .._core import options, tags
from .._measure import reduce
from .._measure.reduce import Point
from .._tf import summaries, tf, v1
from .call import Call


class Series(NamedTuple):
    """Where one call's points go."""

    writer: Any
    tag: str
    metadata: bytes
    replica: int = 0
    keeps_nonfinite: bool = False
    """Whether the value is written even if nothing in it is finite."""


@functools.lru_cache(maxsize=1024)
def metadata(plugin: str, description: str | None = None, content: bytes = b"") -> bytes:
    message = v1.SummaryMetadata(summary_description=description)
    message.plugin_data.plugin_name = plugin
    message.plugin_data.content = content
    return message.SerializeToString()


def write(call: Call, series: Series, step: Any, point: Point, instead: str) -> Any:
    """Returns whether the point's own value was written."""
    put = functools.partial(write_tensor, summaries.handle(series.writer), step)
    bad = reduce.total(point.nonfinite)
    first_replica = series.replica == 0

    def put_value() -> Any:
        return after([put(series.tag, point.value, series.metadata)], True)

    def put_companion(leaf: str, value: Any) -> Any:
        return put(tags.companion(call.tag, leaf), value, metadata("scalars"))

    def clean() -> Any:
        ops = call.clean()
        if first_replica:
            ops.append(put_value())
            if options.current().fraction == "always":
                ops.append(put_companion(tags.FRACTION, _tf.constant(0.0, tf.float32)))
        return after(ops, first_replica)

    def dirty() -> Any:
        fraction, *counts = companions(point)
        wanted = first_replica and (series.keeps_nonfinite or bad < point.size)
        written = _tf.cond(wanted, put_value, lambda: after([], False))
        ops = [put_companion(tags.FRACTION, fraction)]
        if first_replica:
            ops += map(put_companion, tags.KINDS, counts)
        with tf.control_dependencies(None if tf.executing_eagerly() else [written, *ops]):
            return after(call.nonfinite(step, point, instead), written)

    return _tf.cond(bad > 0, dirty, clean)


def write_tensor(handle: Any, step: Any, tag: Any, value: Any, metadata: Any) -> Any:
    with tf.device("cpu:0"):
        step = _tf.constant(step, tf.int64) if type(step) is int else step
        tag = _tf.constant(tag, tf.string) if type(tag) is str else tag
        metadata = _tf.constant(metadata, tf.string) if type(metadata) is bytes else metadata
        value = value if _tf.is_tensor(value) else tf.constant(value)
        return summaries.gen_summary_ops.write_summary(handle, step, value, tag, metadata)


def companions(point: Point) -> list[Any]:
    """The non-finite fraction and the three counts, as float32 scalars."""
    if not _tf.is_tensor(point.nonfinite):
        return list(np.array([point.nonfinite.sum() / point.size, *point.nonfinite], np.float32))
    counts = tf.cast(point.nonfinite, tf.float64)
    fraction = tf.reduce_sum(counts, keepdims=True) / tf.cast(point.size, tf.float64)
    return tf.unstack(tf.cast(tf.concat([fraction, counts], 0), tf.float32), 4)


def after(ops: list[Any], result: Any) -> Any:
    """`result`, which in a graph is a tensor that waits for `ops`."""
    if tf.executing_eagerly():
        return result
    with tf.control_dependencies(ops):
        return tf.identity(result) if _tf.is_tensor(result) else tf.constant(result)
