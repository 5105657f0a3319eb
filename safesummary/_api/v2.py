"""The functions of `tf.summary`. Each has stock's signature, and returns whether it wrote."""

from __future__ import annotations

import functools
import re
import types
from typing import Any, Callable, NamedTuple

import numpy as np

from .. import _tf
from .._core import options, tags
from .._core.guard import Fault, guard, stands_in_for
from .._live import flusher, mailbox
from .._live import record as _record
from .._live import writer as _writer
from .._live.call import Call
from .._live.writer import create_file_writer
from .._measure import coerce, media, reduce
from .._measure.reduce import Point
from .._tf import summaries, tf

__all__ = [
    "audio",
    "create_file_writer",
    "experimental",
    "flush",
    "histogram",
    "image",
    "scalar",
    "text",
    "write",
]

_WAV = b"\x10\x0b"  # AudioPluginData(encoding=WAV)


class _Measure(NamedTuple):
    """How to get a call's point, once its checks have passed."""

    metadata: bytes
    point: Callable[[], Point]
    instead: str = "logged it anyway"
    keeps_nonfinite: bool = False
    packed: Callable[[], Point] | None = None
    """The point with its value as a vector of numbers, if it can leave XLA that way."""
    unpack: Callable[[np.ndarray], Any] = np.asarray


@stands_in_for("v2.summary.histogram")
def histogram(
    name: str, data: Any, step: Any = None, buckets: Any = None, description: str | None = None
) -> Any:
    """Writes a histogram of the finite values of `data`, and the fraction that is not finite.

    >>> histogram("weights", [1.0, 2.0, float("nan")], step=0)  # buckets from 1 to 2, and 1/3
    """

    def prepare(call: Call) -> _Measure:
        values, count = coerce.numeric(call, data), coerce.buckets(call, buckets)

        def packed() -> Point:
            low, high, counts = reduce.binned(values, count)
            vector = tf.concat([[low, high], tf.cast(counts, tf.float64)], 0)
            vector.set_shape([2 + max(count, 1) + len(tags.KINDS)])
            return Point(vector, tf.size(values, tf.int64), counts[-len(tags.KINDS) :])

        return _Measure(
            _record.metadata("histograms", description),
            lambda: reduce.histogram(values, count),
            "left them out of the histogram",
            packed=packed,
            unpack=_histogram_unpacker(count),
        )

    return _log(name, "histogram_summary", step, prepare)


@stands_in_for("v2.summary.scalar")
def scalar(name: str, data: Any, step: Any = None, description: str | None = None) -> Any:
    """Writes a number if it is finite as a float32, and beside it whether it was."""

    def prepare(call: Call) -> _Measure:
        value = coerce.scalar(call, coerce.scalar_shaped(call, data))
        keep = options.current().keep_nonfinite_scalars
        return _Measure(
            _record.metadata("scalars", description),
            lambda: reduce.scalar(value),
            "logged it anyway" if keep else "skipped the point",
            keep,
            packed=lambda: reduce.scalar(value)._replace(value=tf.reshape(value, [1])),
            unpack=lambda vector: np.float32(vector[0]),
        )

    return _log(name, "scalar_summary", step, prepare)


@stands_in_for("v2.summary.image")
def image(
    name: str, data: Any, step: Any = None, max_outputs: Any = 3, description: str | None = None
) -> Any:
    """Writes the first images of a `[k, height, width, channels]` batch."""

    def prepare(call: Call) -> _Measure:
        images = coerce.numeric(call, data)
        media.require_image(call, images, channels=(1, 2, 3, 4))
        limit = coerce.count(call, "max_outputs", max_outputs, 0)
        return _Measure(
            _record.metadata("images", description),
            lambda: reduce.tally(media.encode_images(images, limit), images),
            "those pixels show no real colour",
        )

    return _log(name, "image_summary", step, prepare)


@stands_in_for("v2.summary.audio")
def audio(
    name: str,
    data: Any,
    sample_rate: Any,
    step: Any = None,
    max_outputs: Any = 3,
    encoding: str | None = None,
    description: str | None = None,
) -> Any:
    """Writes the first clips of a `[k, frames, channels]` batch."""

    def prepare(call: Call) -> _Measure:
        call.require(encoding in (None, "wav"), Fault("encoding", "unknown encoding", "used WAV"))
        clips = coerce.numeric(call, data)
        media.require_audio(call, clips)
        rate = coerce.count(call, "sample_rate", sample_rate, 1)
        limit = coerce.count(call, "max_outputs", max_outputs, 0)
        return _Measure(
            _record.metadata("audio", description, _WAV),
            lambda: reduce.tally(media.encode_audio(clips, rate, limit), clips),
            "those samples carry no real sound",
        )

    return _log(name, "audio_summary", step, prepare)


@stands_in_for("v2.summary.text")
def text(name: str, data: Any, step: Any = None, description: str | None = None) -> Any:
    """Writes a string tensor."""

    def record(tag: str) -> Any:
        with guard(tag):
            return _write_unmeasured(
                tag, step, coerce.text(data), _record.metadata("text", description)
            )
        return None

    return _if_recording(name, "text_summary", record)


@stands_in_for("v2.summary.write")
def write(
    tag: Any, tensor: Any, step: Any = None, metadata: Any = None, name: str | None = None
) -> Any:
    """Writes any tensor, or the result of a callable, under exactly this tag."""

    def record(_: str) -> Any:
        value = tensor() if callable(tensor) else tensor
        with guard(tag):
            serialized = getattr(metadata, "SerializeToString", lambda: metadata)()
            value = coerce.dense(value)
            return _write_unmeasured(tag, step, value, b"" if metadata is None else serialized)
        return None

    return _if_recording(name, "write_summary", record)


@stands_in_for("v2.summary.experimental.write_raw_pb")
def write_raw_pb(tensor: Any, step: Any = None, name: str | None = None) -> Any:
    """Writes serialized `Summary` protos."""

    def record(tag: str) -> Any:
        with guard(tag):
            protos, put = coerce.text(tensor), summaries.gen_summary_ops.write_raw_proto_summary
            return _put_once(tag, step, lambda _: functools.partial(put, tensor=protos))
        return None

    return _if_recording(name, "write_raw_pb", record)


@stands_in_for("v2.summary.experimental.set_step")
def set_step(step: Any) -> None:
    """Sets this thread's default step. It is judged when a summary uses it."""
    if options.current().strict:
        summaries.stock(summaries.summary_ops_v2.set_step)(step)
    summaries.state().step = step


@stands_in_for("v2.summary.flush")
def flush(writer: Any = None, name: str | None = None) -> Any:
    """Sends what `writer`, or the default writer, holds to the disk."""
    with guard("flush", "writer", "carried on"):
        return summaries.stock(summaries.summary_ops_v2.flush)(writer, name)
    return None


experimental = types.SimpleNamespace(
    get_step=summaries.summary_ops_v2.get_step,
    set_step=set_step,
    summary_scope=summaries.summary_ops_v2.summary_scope,
    write_raw_pb=write_raw_pb,
)


def _histogram_unpacker(buckets: Any) -> Callable[[np.ndarray], Any]:
    return lambda row: reduce.unpack(reduce.Binned(row[0], row[1], row[2:]), buckets).value


def _if_recording(name: Any, kind: str, record: Callable[[str], Any]) -> Any:
    """Runs `record(tag)` where stock would record. It returns None if it skips the summary."""
    if summaries.state().writer is None:
        return _skipped()
    recording = summaries.recording()
    if recording is False:
        return _skipped()
    tag = summaries.full_tag(coerce.name(name, kind))

    def attempt() -> Any:
        written = record(tag)
        return written if _tf.is_tensor(written) else _tf.constant(bool(written), tf.bool)

    if tf.executing_eagerly():
        written = attempt()
        _writer.count_write(summaries.state().writer)
        flusher.stop_if_diverged()
        return written
    with tf.name_scope(kind), _tf.unobserved():
        written = _tf.cond(recording, attempt, _skipped)
    summaries.add_to_summary_ops(written)
    return written


def _log(name: Any, kind: str, step: Any, prepare: Callable[[Call], _Measure]) -> Any:
    def record(tag: str) -> Any:
        with guard(tag), _tf.unobserved():
            replica = _tf.replica_id()
            if replica:  # strategies run replica n under a name scope of its own
                tag = tags.on_replica(re.sub(r"(^|(?<=/))replica_\d+/", "", tag, count=1), replica)
            call = _begin(tag)
            at = coerce.step(call, step)
            measure = prepare(call)
            series = _record.Series(
                summaries.state().writer, tag, measure.metadata, replica, measure.keeps_nonfinite
            )
            instead = "only replica 0 is logged" if replica else measure.instead
            if not _tf.in_xla():
                return call.checked(
                    lambda: _record.write(call, series, at, measure.point(), instead), _skipped
                )
            if measure.packed is None or call.portable:
                raise _cannot_leave_xla()
            return mailbox.post(call, series, at, measure.packed(), measure.unpack, instead)
        return None

    return _if_recording(name, kind, record)


def _write_unmeasured(tag: Any, step: Any, value: Any, metadata: Any) -> Any:
    def prepare(call: Call) -> Callable[[Any, Any], Any]:
        name, about = coerce.string(call, "tag", tag), coerce.string(call, "metadata", metadata)
        return lambda handle, at: _record.write_tensor(handle, at, name, value, about)

    return _put_once(tag, step, prepare)


def _put_once(tag: Any, step: Any, prepare: Callable[[Call], Callable[[Any, Any], Any]]) -> Any:
    """Runs `prepare(call)(handle, step)` on replica 0, for a value with nothing to count."""
    if _tf.replica_id():
        return None
    if _tf.in_xla():
        raise _cannot_leave_xla()
    call = _begin(tag if isinstance(tag, str) else "write")
    at, put = coerce.step(call, step), prepare(call)
    handle = summaries.handle(summaries.state().writer)
    with tf.device("cpu:0"):
        return call.checked(lambda: _record.after([put(handle, at)], True), _skipped)


def _begin(tag: str) -> Call:
    return Call(
        tag, not tf.executing_eagerly() and summaries.is_exportable(summaries.state().writer)
    )


def _skipped() -> Any:
    return _tf.constant(False, tf.bool)


def _cannot_leave_xla() -> Fault:
    return Fault("xla", "this summary cannot leave XLA: log it outside the compiled function")
