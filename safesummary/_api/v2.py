"""The functions of `tf.summary`, with stock's signatures."""

from __future__ import annotations

import os

from .. import _tf
from .._core import options
from .._core.guard import Fault, guard, stands_in_for
from .._live.writer import Writer, WriterFile
from .._tf import summaries, tf
from .._tf.types import Int, Op, Proto, SummaryWriter, Tensor, TensorLike
from . import kinds
from .dispatch import log
from .tracing import graph, trace_export, trace_on
from .trackers import announce, heard_by_trackers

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


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.HistogramSummary(context, data, buckets, description)

    return log(name, "histogram_summary", step, make, data)


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.ScalarSummary(context, data, description)

    return log(name, "scalar_summary", step, make, data)


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.ImageSummary(context, data, max_outputs, description)

    return log(name, "image_summary", step, make)


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.AudioSummary(context, data, sample_rate, max_outputs, encoding, description)

    return log(name, "audio_summary", step, make)


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.TextSummary(context, data, description)

    return log(name, "text_summary", step, make)


@heard_by_trackers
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

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.VerbatimSummary(context, tag, value[0], metadata)

    def compute() -> None:
        value.append(tensor() if callable(tensor) else tensor)

    return log(tag, "write_summary", step, make, compute=compute, scope=name)


@heard_by_trackers
@stands_in_for("v2.summary.experimental.write_raw_pb")
def write_raw_pb(tensor: TensorLike, step: Int | None = None, name: str | None = None) -> Tensor:
    """Writes serialized `Summary` protos, and counts the non-finite scalars in them.

    Args:
        tensor: one or more strings.
        step: a whole number; by default, that of `as_default()` or `experimental.set_step()`.
        name: of the op in a graph.
    """

    def make(context: kinds.Context) -> kinds.Summary:
        return kinds.RawProtosSummary(context, tensor)

    return log(name, "write_raw_pb", step, make, scope=name)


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
            directory = os.fsdecode(_plain(logdir, None))
            suffix = os.fsdecode(_plain(filename_suffix, ".v2"))
            queue = int(_plain(max_queue, 10))
            millis = _plain(flush_millis, 120_000)
            file = WriterFile(directory, suffix, queue, float(millis) / 1000)
            announce(file, directory, max_queue=queue, flush_millis=millis, filename_suffix=suffix)
            return Writer(file)
    return tf.summary.create_noop_writer()


def _plain(value: TensorLike, default: object) -> TensorLike:
    value = value.numpy() if tf.is_tensor(value) else value
    return default if value is None else value
