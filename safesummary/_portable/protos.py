"""v1 summaries: each is a serialized `Summary`, the user's value followed by its companions.

A Session graph gets exactly as many ops as from stock, because the default seed of every later
random op depends on that number. So all the work is done inside one function call.
"""

from __future__ import annotations

from typing import Callable

import numpy as np

from .. import _tf
from .._core import options, tags
from .._measure import coerce, kernels, media, reduce
from .._measure.reduce import Plan
from .._tf import devices, summaries, tf, v1
from .._tf.summaries import gen_logging_ops, stock
from .._tf.types import String, Tensor, TensorLike, Values
from .call import Call, GraphCall, Point, after, companion

OWN_OP = "safesummary_guarded"
"""The name of each stock op that is already safe, by which imported graphs are told apart."""

Body = Callable[..., Tensor]


def histogram(
    tag: String, values: Values, name: str | None = None, destination: tuple[Tensor, ...] = ()
) -> Tensor:
    plan = _plan(values)
    with devices.beside(values):
        return _build(_histogram, tag, values, [], (plan,), name, destination, checked=False)


def scalar(
    tag: String, value: Tensor, name: str | None = None, destination: tuple[Tensor, ...] = ()
) -> Tensor:
    with devices.beside(value):
        return _build(_scalar, tag, value, [], (), name, destination)


def image(tag: String, images: Tensor, max_outputs: int, name: str | None = None) -> Tensor:
    with devices.beside(images):
        return _build(_image, tag, images, [], (max_outputs,), name)


def audio(
    tag: String, clips: Tensor, sample_rate: TensorLike, max_outputs: int, name: str | None = None
) -> Tensor:
    rate = coerce.dense(sample_rate, dtype_hint=tf.float32, name="sample_rate")
    with devices.beside(clips):
        return _build(_audio, tag, clips, [rate], (max_outputs,), name, checked=True)


def _build(
    body: Body,
    tag: String,
    data: Tensor,
    tensors: list[Tensor],
    settings: tuple[object, ...],
    name: str | None,
    destination: tuple[Tensor, ...] = (),
    checked: bool | None = None,
) -> Tensor:
    """`body(call, step, data, *tensors, *settings)`, also written to a (writer, step) if given."""
    is_written = bool(destination)
    with _tf.without_op_callbacks():
        if not _tf.in_session_graph() or _tf.in_function():
            args = (data, *tensors, *settings, *destination)
            (summary,) = _summary(body, None, None, is_written, options.current(), tag, *args)
            return tf.identity(summary, name or None)
        # Calls share a function unless it may have to name the user's line when it runs.
        checked = not data.shape.is_fully_defined() if checked is None else checked
        user_line = _tf.user_line() if checked else ""
        shape = (
            None if body is _histogram or data.shape.rank is None else tuple(data.shape.as_list())
        )
        with tf.device(devices.HOST):  # a GPU has no kernel for a string constant
            tag = tf.convert_to_tensor(tag, tf.string, name="tag")
        static = (body, user_line, shape, is_written, options.current())
        args = (tag, data, *tensors, *settings, *destination)
        return _tf.call(_summary, *static, *args, inline=False, name=name or None)[0]


def _summary(
    body: Body,
    user_line: str | None,
    shape: tuple[int | None, ...] | None,
    is_written: bool,
    traced_options: options.Options,
    tag: String,
    data: Tensor,
    *args: Tensor,
) -> list[Tensor]:
    """`traced_options` is here to be part of the key under which this is traced."""
    if shape is not None:
        data.set_shape(shape)
    handle, step = args[-2:] if is_written else (None, None)
    call = GraphCall(tag, user_line)
    if is_written:
        step = coerce.step(call, step)
        args = args[:-2]
    make = body(call, step, tf.stop_gradient(data), *args)

    def finish() -> Tensor:
        summary = make()
        if not is_written:
            return summary
        with tf.device("cpu:0"):
            written = summaries.gen_summary_ops.write_raw_proto_summary(handle, step, summary)
        return after([written], summary)

    return [call.checked(finish, lambda: tf.constant(""))]


def _plan(values: Values) -> Plan:
    """TensorFlow 1 has no XLA to beat stock's op with, so there that op gets every size."""
    return Plan((0,), jit=False) if _tf.IS_OLD else reduce.plan_for(values)


def _histogram(call: Call, step: Tensor, values: Values, plan: Plan) -> Callable[[], Tensor]:
    def sweep(block: int) -> Tensor:
        if block:
            return _large_histogram(call, step, values, plan, block)
        copy = _private_copy(values)
        if not values.dtype.is_floating:
            return _clean(call, _stock_histogram(call.tag, copy))
        # A sum that overflows only sends clean values the long way round.
        return _tf.cond(
            tf.math.is_finite(tf.reduce_sum(copy)),
            lambda: _clean(call, _stock_histogram(call.tag, copy)),
            lambda: _masked_histogram(call, step, copy),
        )

    return lambda: reduce.by_size(values, plan, sweep)


def _private_copy(values: Values) -> Tensor:
    """A vector that a training op cannot change under us, as it can a v1 variable."""
    values = tf.reshape(values, [-1])
    wide = kernels.widen(values)
    return wide if wide.dtype != values.dtype else summaries.gen_array_ops.deep_copy(wide)


def _stock_histogram(tag: String, finite: Tensor) -> Tensor:
    if finite.dtype == tf.float64:  # stock counts the greatest float64 outside its array
        finite = tf.minimum(finite, np.nextafter(kernels.FLOAT64_MAX, 0))
    with tf.device("cpu:0"):
        return stock(gen_logging_ops.histogram_summary)(tag, finite, name=OWN_OP)


def _masked_histogram(call: Call, step: Tensor, values: Values) -> Tensor:
    summary = _stock_histogram(call.tag, _select(values, tf.math.is_finite(values)))
    kinds = [tf.math.is_nan(values), values > values.dtype.max, values < values.dtype.min]
    counts = tf.stack([tf.math.count_nonzero(kind) for kind in kinds])
    return _finish_histogram(call, step, Point(summary, tf.size(values, tf.int64), counts))


def _large_histogram(call: Call, step: Tensor, values: Values, plan: Plan, block: int) -> Tensor:
    counts, low, high, total, squares = reduce.limit_counts(tf.reshape(values, [-1]), plan, block)
    finite = tf.cast(counts[: len(kernels.V1_LIMITS)], tf.float64)
    with tf.device("cpu:0"):
        # Like stock, give each run of empty buckets as one bucket with the run's last limit.
        kept = (finite > 0) | tf.concat([finite[1:] > 0, [True]], 0)
        histo = _encode(
            "HistogramProto",
            min=low,
            max=high,
            num=tf.reduce_sum(finite),
            sum=total,
            sum_squares=squares,
            bucket_limit=_select(kernels.V1_LIMITS, kept),
            bucket=_select(finite, kept),
        )
        summary = _encode("Summary", value=_encode("Summary.Value", tag=call.tag, histo=histo))
        summary = _merge([summary])  # parses it and writes it again, with stock's field packing
    nonfinite = counts[len(kernels.V1_LIMITS) :]
    return _finish_histogram(call, step, Point(summary, tf.size(values, tf.int64), nonfinite))


def _finish_histogram(call: Call, step: Tensor, point: Point) -> Tensor:
    return _finish(call, step, point, "left them out of the histogram")


def _scalar(call: Call, step: Tensor, data: Tensor) -> Callable[[], Tensor]:
    value = coerce.scalar(call, data)

    def make() -> Tensor:
        point = Point.of_scalar(_scalar_op(call.tag, value), value)
        return _finish(call, step, point, "logged it anyway", keep=True)

    return make


def _image(call: Call, step: Tensor, images: Tensor, max_outputs: int) -> Callable[[], Tensor]:
    media.require_image(call, images, channels=(1, 3, 4))

    def make() -> Tensor:
        as_is = images.dtype in (tf.uint8, tf.float16, tf.float32, tf.float64)
        pixels = images if as_is else tf.cast(images, tf.float32)
        with tf.device("cpu:0"):
            summary = gen_logging_ops.image_summary(call.tag, pixels, max_outputs)
        return _finish(call, step, Point.of_values(summary, images), "those pixels are drawn red")

    return make


def _audio(
    call: Call, step: Tensor, clips: Tensor, rate: Tensor, max_outputs: int
) -> Callable[[], Tensor]:
    clips = media.with_channels(clips)
    media.require_audio(call, clips)
    rate = tf.cast(coerce.sample_rate(call, rate), tf.float32)

    def make() -> Tensor:
        samples = tf.cast(clips, tf.float32)
        with tf.device("cpu:0"):
            summary = gen_logging_ops.audio_summary_v2(call.tag, samples, rate, max_outputs)
        return _finish(
            call, step, Point.of_values(summary, clips), "those samples carry no real sound"
        )

    return make


def _finish(call: Call, step: Tensor, point: Point, remedy: str, keep: bool = False) -> Tensor:
    return _tf.cond(
        tf.reduce_sum(point.nonfinite) > 0,
        lambda: _dirty(call, step, point, remedy, keep),
        lambda: _clean(call, point.value),
    )


def _clean(call: Call, summary: Tensor) -> Tensor:
    if options.current().fraction == "always":
        summary = _merge([summary, _scalar_op(companion(call.tag, tags.FRACTION), 0.0)])
    ops = call.clean()
    return after(ops, summary) if ops else summary


def _dirty(call: Call, step: Tensor, point: Point, remedy: str, keep: bool) -> Tensor:
    summary, size, counts = point
    with tf.device("cpu:0"):
        own = summary if keep else tf.where(tf.reduce_sum(counts) < size, summary, "")
    companions = [_scalar_op(*pair) for pair in point.companions(call.tag)]
    return after(call.nonfinite(step, point, remedy), _merge([own, *companions]))


def _scalar_op(tag: String, value: Tensor) -> Tensor:
    with tf.device("cpu:0"):
        return stock(gen_logging_ops.scalar_summary)(tag, value, name=OWN_OP)


def _select(vector: Tensor, mask: Tensor) -> Tensor:
    """`tf.boolean_mask`, without its deprecation warning in TensorFlow 1."""
    return tf.gather(vector, tf.reshape(tf.where(mask), [-1]))


def _merge(parts: list[Tensor]) -> Tensor:
    with tf.device("cpu:0"):
        return gen_logging_ops.merge_summary(parts)


def _encode(message: str, **fields: Tensor) -> Tensor:
    rows = [tf.reshape(value, [1, -1]) for value in fields.values()]
    sizes = tf.stack([tf.shape(row)[1:] for row in rows], axis=1)
    return v1.io.encode_proto(sizes, rows, list(fields), "tensorflow." + message)[0]
