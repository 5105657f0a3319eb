"""Each kind of TF2 summary: how its arguments are coerced, and what each back end makes of them."""

from __future__ import annotations

from typing import Callable, NamedTuple

from .. import _tf
from .._core.guard import Fault
from .._core.options import Options
from .._live import pending
from .._live.deliver import histogram_series, scalar_series
from .._live.record import Series, metadata
from .._measure import coerce, kernels, media, reduce
from .._measure.packing import ToBin
from .._portable import writes
from .._portable.call import Call, Point, after
from .._tf import summaries, tf
from .._tf.types import Bool, Int, Proto, Tensor, TensorLike, Values

_WAV = b"\x10\x0b"  # AudioPluginData(encoding=WAV)


class Context(NamedTuple):
    """What is known of one call of a summary function, apart from its arguments."""

    call: Call
    options: Options
    replica: int


class Summary:
    """Making one coerces its arguments, and leaves what cannot be judged yet on the `Call`."""

    series: Series

    def payload(self) -> pending.Payload:
        """What Python needs of the tensors."""
        raise NotImplementedError

    def write_in_graph(self, step: Int) -> Tensor:
        """Builds the ops that write it without Python. Gives whether they wrote the payload."""
        raise NotImplementedError

    def will_write(self) -> Bool:
        """Whether the payload will be written, as far as a graph can tell without reducing it."""
        return True


class _Measured(Summary):
    """One whose non-finite values are counted."""

    def __init__(self, context: Context, series: Series) -> None:
        self._call = context.call
        if context.replica:
            remedy = "only replica 0 is logged"
            series = series._replace(remedy=remedy, replica=context.replica, shows_last=False)
        self.series = series

    def write_in_graph(self, step: Int) -> Tensor:
        series = self.series
        rest = series.metadata, metadata("scalars"), series.masked, series.shows_last, series.remedy
        return writes.write_point(self._call, step, self._point(), *rest)

    def _point(self) -> Point:
        raise NotImplementedError


class HistogramSummary(_Measured):
    def __init__(
        self, context: Context, data: TensorLike, buckets: Int | None, description: str | None
    ) -> None:
        super().__init__(context, histogram_series(context.call.tag, context.options, description))
        values = coerce.numeric(context.call, data)
        count = coerce.buckets(context.call, buckets)
        self._buckets = count
        self._to_bin = ToBin(
            values, tf.maximum(count, 1) if _tf.is_tensor(count) else max(count, 1)
        )

    def payload(self) -> pending.Payload:
        return pending.Histogram(self._to_bin, self._buckets)

    def _point(self) -> Point:
        packed = reduce.binned(*self._to_bin)
        table = kernels.bucket_table(packed, self._to_bin.values.dtype)
        return Point.of_binned(table[: self._buckets], packed)


class ScalarSummary(_Measured):
    def __init__(self, context: Context, data: TensorLike, description: str | None) -> None:
        super().__init__(context, scalar_series(context.call.tag, context.options, description))
        self._value = coerce.scalar(context.call, coerce.scalar_shaped(context.call, data))

    def payload(self) -> pending.Payload:
        return pending.Scalar(self._value)

    def will_write(self) -> Bool:
        return bool(self.series.replica) or not self.series.masked or tf.math.is_finite(self._value)

    def _point(self) -> Point:
        return Point.of_scalar(self._value, self._value)


class _Media(_Measured):
    """Its payload is made by ops that must not see data that failed a check."""

    _values: Values
    _encode: Callable[[], Tensor]

    def payload(self) -> pending.Payload:
        refuse_in_xla()
        (encoded,) = _tf.only_if(self._call.passed(), lambda: [_serialize(self._encode())])
        return pending.Media(encoded, ToBin(self._values, 1))

    def _point(self) -> Point:
        return Point.of_values(self._encode(), self._values)


class ImageSummary(_Media):
    def __init__(
        self, context: Context, data: TensorLike, max_outputs: Int, description: str | None
    ) -> None:
        call = context.call
        remedy = "those pixels show no real colour"
        described = metadata("images", description)
        super().__init__(context, Series(call.tag, described, context.options, remedy))
        images = coerce.numeric(call, data)
        self._values = images
        media.require_image(call, images, channels=(1, 2, 3, 4))
        limit = coerce.count(call, "max_outputs", max_outputs, 0)
        self._encode = lambda: media.encode_images(images, limit)


class AudioSummary(_Media):
    def __init__(
        self,
        context: Context,
        data: TensorLike,
        sample_rate: Int,
        max_outputs: Int,
        encoding: str | None,
        description: str | None,
    ) -> None:
        call = context.call
        remedy = "those samples carry no real sound"
        described = metadata("audio", description, _WAV)
        super().__init__(context, Series(call.tag, described, context.options, remedy))
        call.require(encoding in (None, "wav"), Fault("encoding", "unknown encoding", "used WAV"))
        clips = coerce.numeric(call, data)
        self._values = clips
        media.require_audio(call, clips)
        rate = tf.cast(tf.maximum(tf.round(coerce.sample_rate(call, sample_rate)), 1), tf.int32)
        limit = coerce.count(call, "max_outputs", max_outputs, 0)
        self._encode = lambda: media.encode_audio(clips, rate, limit)


class VerbatimSummary(Summary):
    """Any tensor, written as it is."""

    def __init__(
        self, context: Context, tag: TensorLike, value: TensorLike, described: Proto | bytes | None
    ) -> None:
        self.series = Series(context.call.tag, b"", context.options)
        described = b"" if described is None else described
        serialized = getattr(described, "SerializeToString", lambda: described)()
        self._tag = coerce.string(context.call, "tag", tag)
        self._value = coerce.dense(value)
        self._metadata = coerce.string(context.call, "metadata", serialized)

    def payload(self) -> pending.Payload:
        refuse_in_xla()
        return pending.Verbatim(self._tag, self._metadata, _serialize(self._value))

    def write_in_graph(self, step: Int) -> Tensor:
        return after([writes.write(step, self._tag, self._value, self._metadata)], True)


class TextSummary(VerbatimSummary):
    def __init__(self, context: Context, data: TensorLike, description: str | None) -> None:
        super().__init__(
            context, context.call.tag, coerce.text(data), metadata("text", description)
        )


class RawProtosSummary(Summary):
    def __init__(self, context: Context, strings: TensorLike) -> None:
        self.series = Series(context.call.tag, b"", context.options)
        self._strings = coerce.text(strings)

    def payload(self) -> pending.Payload:
        refuse_in_xla()
        return pending.RawProtos(self._strings)

    def write_in_graph(self, step: Int) -> Tensor:
        with tf.device("cpu:0"):
            handle = summaries.handle(summaries.default_writer())
            written = summaries.gen_summary_ops.write_raw_proto_summary(handle, step, self._strings)
            return after([written], True)


def refuse_in_xla() -> None:
    if _tf.in_xla():
        raise Fault("xla", "this summary cannot leave XLA: log it outside the compiled function")


def _serialize(tensor: Tensor) -> Tensor:
    with tf.device("cpu:0"):
        return tf.io.serialize_tensor(tensor)
