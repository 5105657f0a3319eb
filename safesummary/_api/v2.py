"""The functions of `tf.summary`, with stock's signatures."""

from __future__ import annotations

import functools
import os
from typing import Callable

import numpy as np

from .. import _tf
from .._core import options
from .._core.guard import Fault, guard, stands_in_for
from .._live import hand_built
from .._live.deliver import deliver, scalars
from .._live.record import Record, Series, event, metadata
from .._live.sink import Sink
from .._live.writer import Writer, WriterFile
from .._measure import coerce, host, kernels, media, reduce
from .._measure.parcel import Binning
from .._portable import writes
from .._portable.call import Point, after
from .._tf import summaries, tf, v1
from .._tf.types import Int, Op, Proto, SummaryWriter, Tensor, TensorLike, Values
from .dispatch import Context, Summary, cannot_leave_xla, log
from .tracing import graph, trace_export, trace_on

__all__ = [
    "audio",
    "create_file_writer",
    "flush",
    "graph",
    "histogram",
    "image",
    "scalar",
    "text",
    "trace_export",
    "trace_on",
    "write",
]

_WAV = b"\x10\x0b"  # AudioPluginData(encoding=WAV)


@stands_in_for("v2.summary.histogram")
def histogram(
    name: str,
    data: TensorLike,
    step: Int | None = None,
    buckets: Int | None = None,
    description: str | None = None,
) -> Tensor:
    """Writes a histogram of the finite values of `data`, and the fraction that is not finite.

    Args:
        name: the tag, under the current name scope.
        data: numbers of any shape.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        buckets: how many, 30 by default.
        description: Markdown for TensorBoard.

    Returns:
        A boolean tensor: whether the summary was written.

    >>> with safesummary.create_file_writer(logdir).as_default():
    ...     bool(safesummary.histogram("weights", [1.0, 2.0, float("nan")], step=0))
    True
    """

    def prepare(context: Context) -> Summary:
        values, count = coerce.numeric(context.call, data), coerce.buckets(context.call, buckets)
        slots = tf.maximum(count, 1) if _tf.is_tensor(count) else max(count, 1)
        remedy = "left them out of the histogram"
        series = _series(context, metadata("histograms", description), remedy, masked=True)

        def receive(sink: Sink, at: int, time: float, binned: np.ndarray, rows: int) -> bool:
            table = host.table(binned)[:rows]
            return deliver(sink, Record(series, at, time, host.tally(binned), table))

        def point() -> Point:
            binned = reduce.binned(values, slots)
            return Point.of_binned(kernels.bucket_table(binned, values.dtype)[:count], binned)

        parts = [Binning(values, slots), count]
        return Summary(lambda: parts, receive, _portable(context, series, point))

    return log(name, "histogram_summary", step, prepare, data)


@stands_in_for("v2.summary.scalar")
def scalar(
    name: str, data: TensorLike, step: Int | None = None, description: str | None = None
) -> Tensor:
    """Writes a number if it is finite as a float32, and beside it whether it was.

    Args:
        name: the tag, under the current name scope.
        data: one number.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        description: Markdown for TensorBoard.

    Returns:
        A boolean tensor: whether the summary was written.

    >>> with safesummary.create_file_writer(logdir).as_default():
    ...     [bool(safesummary.scalar("loss", x, step=0)) for x in (0.5, float("nan"))]
    [True, False]
    """

    def prepare(context: Context) -> Summary:
        value = coerce.scalar(context.call, coerce.scalar_shaped(context.call, data))
        series = scalars(context.call.tag, context.options, description)
        series = _series(context, series.metadata, "") if context.replica else series

        def receive(sink: Sink, at: int, time: float, number: np.ndarray) -> bool:
            return deliver(sink, Record(series, at, time, host.scalar_tally(number), number))

        point = functools.partial(Point.of_scalar, value, value)
        portable = _portable(context, series, point)
        return Summary(
            lambda: [value],
            receive,
            portable,
            lambda: not series.masked or tf.math.is_finite(value),
        )

    return log(name, "scalar_summary", step, prepare, data)


@stands_in_for("v2.summary.image")
def image(
    name: str,
    data: TensorLike,
    step: Int | None = None,
    max_outputs: Int = 3,
    description: str | None = None,
) -> Tensor:
    """Writes the first images of a batch, and the fraction of it that is not finite.

    Args:
        name: the tag, under the current name scope.
        data: of shape `[k, height, width, channels]`; floats run from 0 to 1.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        max_outputs: how many images to keep.
        description: Markdown for TensorBoard.
    """

    def prepare(context: Context) -> Summary:
        images = coerce.numeric(context.call, data)
        media.require_image(context.call, images, channels=(1, 2, 3, 4))
        limit = coerce.count(context.call, "max_outputs", max_outputs, 0)
        series = _series(
            context, metadata("images", description), "those pixels show no real colour"
        )
        return _encoded(context, series, lambda: media.encode_images(images, limit), images)

    return log(name, "image_summary", step, prepare)


@stands_in_for("v2.summary.audio")
def audio(
    name: str,
    data: TensorLike,
    sample_rate: Int,
    step: Int | None = None,
    max_outputs: Int = 3,
    encoding: str | None = None,
    description: str | None = None,
) -> Tensor:
    """Writes the first clips of a batch, and the fraction of it that is not finite.

    Args:
        name: the tag, under the current name scope.
        data: of shape `[k, frames, channels]`, from -1 to 1.
        sample_rate: in Hz.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        max_outputs: how many clips to keep.
        encoding: "wav", which is the only one.
        description: Markdown for TensorBoard.
    """

    def prepare(context: Context) -> Summary:
        call = context.call
        call.require(encoding in (None, "wav"), Fault("encoding", "unknown encoding", "used WAV"))
        clips = coerce.numeric(call, data)
        media.require_audio(call, clips)
        rate = tf.cast(tf.maximum(tf.round(coerce.sample_rate(call, sample_rate)), 1), tf.int32)
        limit = coerce.count(call, "max_outputs", max_outputs, 0)
        about = metadata("audio", description, _WAV)
        series = _series(context, about, "those samples carry no real sound")
        return _encoded(context, series, lambda: media.encode_audio(clips, rate, limit), clips)

    return log(name, "audio_summary", step, prepare)


@stands_in_for("v2.summary.text")
def text(
    name: str, data: TensorLike, step: Int | None = None, description: str | None = None
) -> Tensor:
    """Writes a string tensor.

    Args:
        name: the tag, under the current name scope.
        data: Markdown; a vector or a matrix shows as a table.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        description: Markdown for TensorBoard.
    """

    def prepare(context: Context) -> Summary:
        about = metadata("text", description)
        return _verbatim(context, context.call.tag, coerce.text(data), about)

    return log(name, "text_summary", step, prepare)


@stands_in_for("v2.summary.write")
def write(
    tag: TensorLike,
    tensor: TensorLike,
    step: Int | None = None,
    metadata: Proto | bytes | None = None,
    name: str | None = None,
) -> Tensor:
    """Writes any tensor as it is.

    Args:
        tag: the exact tag, with no name scope before it.
        tensor: the value, or a callable that gives it and runs only if it is recorded.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        metadata: a `SummaryMetadata`, serialized or not.
        name: of the op in a graph.
    """
    value: list[TensorLike] = []

    def prepare(context: Context) -> Summary:
        about = getattr(
            metadata, "SerializeToString", lambda: b"" if metadata is None else metadata
        )
        strings = (coerce.string(context.call, *x) for x in (("tag", tag), ("metadata", about())))
        return _verbatim(context, next(strings), coerce.dense(value[0]), next(strings))

    def compute() -> None:
        value.append(tensor() if callable(tensor) else tensor)

    return log(tag, "write_summary", step, prepare, compute=compute, scope=name)


@stands_in_for("v2.summary.experimental.write_raw_pb")
def write_raw_pb(tensor: TensorLike, step: Int | None = None, name: str | None = None) -> Tensor:
    """Writes serialized `Summary` protos, and counts the non-finite scalars in them.

    Args:
        tensor: one or more strings.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        name: of the op in a graph.
    """

    def prepare(context: Context) -> Summary:
        protos, chosen = coerce.text(tensor), context.options

        def receive(sink: Sink, at: int, time: float, strings: np.ndarray) -> bool:
            summary = hand_built.parse(b"".join(np.ravel(np.asarray(strings, object))))
            sink.put(v1.Event(wall_time=time, step=at, summary=summary).SerializeToString())
            hand_built.notice(sink, summary, at, chosen)
            return True

        def portable(at: Int) -> Tensor:
            with tf.device("cpu:0"):
                handle = summaries.handle(summaries.default_writer())
                put = summaries.gen_summary_ops.write_raw_proto_summary
                return after([put(handle, at, protos)], True)

        return Summary(lambda: _outside_xla([protos]), receive, portable)

    return log(name, "write_raw_pb", step, prepare, scope=name)


@stands_in_for("v2.summary.experimental.set_step")
def set_step(step: Int | None) -> None:
    """Sets this thread's default step.

    Args:
        step: a whole number or a variable. It is judged when a summary uses it.
    """
    if options.current().strict:
        summaries.stock(summaries.summary_ops_v2.set_step)(step)
    summaries.state().step = step


@stands_in_for("v2.summary.flush")
def flush(writer: SummaryWriter | None = None, name: str | None = None) -> Op | None:
    """Sends what a writer holds to the disk.

    Args:
        writer: by default, the default writer.
        name: not used.
    """
    with guard("flush", "writer", "carried on"):
        return summaries.stock(summaries.summary_ops_v2.flush)(writer, name)
    return None


@stands_in_for("v2.summary.create_file_writer")
def create_file_writer(
    logdir: str | os.PathLike[str],
    max_queue: Int | None = None,
    flush_millis: Int | None = None,
    filename_suffix: str | None = None,
    name: str | None = None,
    experimental_trackable: bool = False,
    experimental_mesh: object = None,
) -> SummaryWriter:
    """Creates a writer that survives a full disk and a lost or unwritable directory.

    Args:
        logdir: the run's directory.
        max_queue: it flushes when more records than this are waiting; 10 by default.
        flush_millis: the longest time between flushes; a local file has them more often.
        filename_suffix: of the event file; ".v2" by default.
        name: of the op in a graph.
        experimental_trackable: gives stock's writer, which can be saved with a model.
        experimental_mesh: gives stock's writer for DTensor.
    """
    with guard(logdir, "writer", "nothing is logged there"):
        if not isinstance(logdir, (str, bytes, os.PathLike)) and not tf.is_tensor(logdir):
            raise Fault(
                "writer", "the log directory is not a path", "nothing is logged there", dropped=1
            )
        logdir = os.fspath(logdir) if isinstance(logdir, os.PathLike) else logdir
        # These writers are part of a graph, so Python cannot stand between it and the disk.
        if experimental_trackable or experimental_mesh or _tf.in_session_graph():
            stock = summaries.stock(summaries.summary_ops_v2.create_file_writer_v2)
            mesh = [experimental_mesh] if experimental_mesh else []
            settings = max_queue, flush_millis, filename_suffix, name, experimental_trackable
            return stock(logdir, *settings, *mesh)
        with tf.init_scope():
            file = WriterFile(
                os.fsdecode(_plain(logdir, None)),
                os.fsdecode(_plain(filename_suffix, ".v2")),
                int(_plain(max_queue, 10)),
                float(_plain(flush_millis, 120_000)) / 1000,
            )
            return Writer(file)
    return tf.summary.create_noop_writer()


def _plain(value: TensorLike, default: object) -> TensorLike:
    value = value.numpy() if tf.is_tensor(value) else value
    return default if value is None else value


def _series(context: Context, about: bytes, remedy: str, masked: bool = False) -> Series:
    remedy = "only replica 0 is logged" if context.replica else remedy
    return Series(context.call.tag, about, context.options, remedy, masked, context.replica)


def _portable(
    context: Context, series: Series, point: Callable[[], Point]
) -> Callable[[Int], Tensor]:
    rest = series.metadata, metadata("scalars"), series.masked, series.shows_last, series.remedy
    return lambda at: writes.write_point(context.call, at, point(), *rest)


def _encoded(
    context: Context, series: Series, encode: Callable[[], Tensor], values: Values
) -> Summary:
    """A summary whose payload is made by ops that must not see data that failed a check."""

    def parts() -> list[Tensor]:
        _outside_xla([])
        return [
            *_tf.only_if(context.call.passed(), lambda: [_serialize(encode())]),
            Binning(values, 1),
        ]

    def receive(sink: Sink, at: int, time: float, payload: bytes, binned: np.ndarray) -> bool:
        return deliver(sink, Record(series, at, time, host.tally(binned), payload))

    return Summary(
        parts, receive, _portable(context, series, lambda: Point.of_values(encode(), values))
    )


def _verbatim(context: Context, tag: TensorLike, value: Tensor, about: TensorLike) -> Summary:
    chosen = context.options

    def receive(sink: Sink, at: int, time: float, name: bytes, meta: bytes, payload: bytes) -> bool:
        written = event(tf.compat.as_str(name), tf.compat.as_bytes(meta), payload, at, time)
        sink.put(written)
        hand_built.notice(sink, v1.Event.FromString(written).summary, at, chosen)
        return True

    return Summary(
        lambda: [*_outside_xla([tag, about]), _serialize(value)],
        receive,
        lambda at: after([writes.write(at, tag, value, about)], True),
    )


def _serialize(tensor: Tensor) -> Tensor:
    with tf.device("cpu:0"):
        return tf.io.serialize_tensor(tensor)


def _outside_xla(parts: list[Tensor]) -> list[Tensor]:
    if _tf.in_xla():
        raise cannot_leave_xla()
    return parts
