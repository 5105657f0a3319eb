"""The functions of `tf.compat.v1.summary`. Each returns a serialized `Summary` tensor."""

from __future__ import annotations

import contextlib
import re
from types import ModuleType
from typing import Callable, Iterable, Iterator, Optional, Sequence

from .. import _tf
from .._core.guard import Fault, guard, report, stands_in_for
from .._measure import coerce, media
from .._portable import protos
from .._portable.call import Call, GraphCall
from .._tf import control_flow, summaries, tf, v1
from .._tf.types import Tensor, TensorLike
from .file_writer import FileWriter, FileWriterCache

__all__ = [
    "FileWriter",
    "FileWriterCache",
    "audio",
    "histogram",
    "image",
    "merge",
    "merge_all",
    "scalar",
    "text",
]

Collections = Optional[Sequence[str]]


@stands_in_for("v1.summary.histogram")
def histogram(
    name: str, values: TensorLike, collections: Collections = None, family: str | None = None
) -> Tensor:
    """A histogram of the finite `values`, followed by the fraction that is not finite.

    Args:
        name: the tag, under the current name scope.
        values: numbers of any shape.
        collections: the graph collections to add it to; that of `merge_all()` by default.
        family: a prefix for the tag, by which TensorBoard groups it.
    """

    def build(call: Call, scope: str) -> Tensor:
        return protos.histogram(call.tag, coerce.numeric(call, values), scope)

    def forward(api: ModuleType, tag: str, step: TensorLike) -> None:
        api.histogram(tag, values, step)

    return _summarize(name, family, collections, values, build, forward, "HistogramSummary")


@stands_in_for("v1.summary.scalar")
def scalar(
    name: str, tensor: TensorLike, collections: Collections = None, family: str | None = None
) -> Tensor:
    """A number, kept even if it is not finite: programs read their loss back from the proto.

    Args:
        name: the tag, under the current name scope.
        tensor: one number.
        collections: the graph collections to add it to; that of `merge_all()` by default.
        family: a prefix for the tag, by which TensorBoard groups it.
    """

    def build(call: Call, scope: str) -> Tensor:
        return protos.scalar(call.tag, coerce.scalar_shaped(call, tensor), scope)

    def forward(api: ModuleType, tag: str, step: TensorLike) -> None:
        api.scalar(tag, tensor, step)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.image")
def image(
    name: str,
    tensor: TensorLike,
    max_outputs: int = 3,
    collections: Collections = None,
    family: str | None = None,
) -> Tensor:
    """The first images of a batch, followed by the fraction of it that is not finite.

    Args:
        name: the tag, under the current name scope.
        tensor: of shape `[k, height, width, channels]`.
        max_outputs: how many images to keep.
        collections: the graph collections to add it to; that of `merge_all()` by default.
        family: a prefix for the tag, by which TensorBoard groups it.
    """

    def build(call: Call, scope: str) -> Tensor:
        limit = _static_count(call, max_outputs)
        return protos.image(call.tag, coerce.numeric(call, tensor), limit, scope)

    def forward(api: ModuleType, tag: str, step: TensorLike) -> None:
        api.image(tag, tensor, step, max_outputs)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.audio")
def audio(
    name: str,
    tensor: TensorLike,
    sample_rate: TensorLike,
    max_outputs: int = 3,
    collections: Collections = None,
    family: str | None = None,
) -> Tensor:
    """The first clips of a batch, followed by the fraction of it that is not finite.

    Args:
        name: the tag, under the current name scope.
        tensor: of shape `[k, frames]` or `[k, frames, channels]`, from -1 to 1.
        sample_rate: in Hz.
        max_outputs: how many clips to keep.
        collections: the graph collections to add it to; that of `merge_all()` by default.
        family: a prefix for the tag, by which TensorBoard groups it.
    """

    def build(call: Call, scope: str) -> Tensor:
        limit = _static_count(call, max_outputs)
        return protos.audio(call.tag, coerce.numeric(call, tensor), sample_rate, limit, scope)

    def forward(api: ModuleType, tag: str, step: TensorLike) -> None:
        clips = media.with_channels(coerce.numeric(GraphCall(tag), tensor))
        api.audio(tag, clips, sample_rate, step, max_outputs)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.text")
def text(name: str, tensor: TensorLike, collections: Collections = None) -> Tensor:
    """A string tensor.

    Args:
        name: the tag, under the current name scope.
        tensor: Markdown; a vector or a matrix shows as a table.
        collections: the graph collections to add it to; that of `merge_all()` by default.
    """
    if summaries.forwards_to_v2():
        _v2().text(name, tensor, summaries.forwarded_step())
        return tf.constant(b"")
    with guard(name):
        return summaries.stock(v1.summary.text)(name, coerce.text(tensor, ValueError), collections)
    return _nothing(collections)


@stands_in_for("v1.summary.merge")
def merge(
    inputs: Iterable[TensorLike], collections: Collections = None, name: str | None = None
) -> Tensor:
    """Joins summaries into one. One that is made inside a loop or a function is left out.

    Args:
        inputs: serialized summaries.
        collections: the graph collections to add the result to; none by default.
        name: of the op.
    """
    if not tf.executing_eagerly() and not tf.is_tensor(inputs):
        inputs = [summary for summary in map(_reachable, inputs) if summary is not None] or [""]
    return summaries.stock(v1.summary.merge)(inputs, collections, name)


@stands_in_for("v1.summary.merge_all")
def merge_all(
    key: str = v1.GraphKeys.SUMMARIES, scope: str | None = None, name: str | None = None
) -> Tensor | None:
    """`merge` for a collection of the default graph, or None if that is empty.

    Args:
        key: the collection.
        scope: a pattern that the names of the summaries must start with.
        name: of the op.
    """
    if tf.executing_eagerly():
        return v1.summary.merge_all(key, scope, name)
    collected = v1.get_collection(key, scope)
    return merge(collected, name=name) if collected else None


def histogram_op(tag: TensorLike, values: TensorLike, name: str | None = None) -> Tensor:
    """Stands in for the `HistogramSummary` op, which older wrappers call directly."""
    return _as_op(protos.histogram, coerce.numeric, tag, values, name or "HistogramSummary")


def scalar_op(tags: TensorLike, values: TensorLike, name: str | None = None) -> Tensor:
    """Stands in for the `ScalarSummary` op. With a list of tags it stays as it is."""
    if isinstance(tags, (list, tuple)) or len(getattr(tags, "shape", None) or ()) > 0:
        return summaries.stock(summaries.gen_logging_ops.scalar_summary)(tags, values, name)
    return _as_op(protos.scalar, coerce.scalar_shaped, tags, values, name or "ScalarSummary")


def write_histogram_op(
    writer: TensorLike,
    step: TensorLike,
    tag: TensorLike,
    values: TensorLike,
    name: str | None = None,
) -> Tensor:
    """Stands in for the op behind `tf.contrib.summary.histogram`."""
    name = name or "WriteHistogramSummary"
    return _as_op(protos.histogram, coerce.numeric, tag, values, name, writer, step)


def write_scalar_op(
    writer: TensorLike,
    step: TensorLike,
    tag: TensorLike,
    value: TensorLike,
    name: str | None = None,
) -> Tensor:
    """Stands in for the op behind `tf.contrib.summary.scalar`."""
    name = name or "WriteScalarSummary"
    return _as_op(protos.scalar, coerce.scalar_shaped, tag, value, name, writer, step)


def _v2() -> ModuleType:
    from . import v2 as api_v2  # it cannot be imported in TensorFlow 1, which never forwards

    return tf.summary if _tf.IS_OLD else api_v2


def _summarize(
    name: object,
    family: str | None,
    collections: Collections,
    data: TensorLike,
    build: Callable[[Call, str], Tensor],
    forward: Callable[[ModuleType, str, TensorLike], None],
    default_name: str = "summary",
) -> Tensor:
    name = coerce.name(name, default_name)
    if summaries.forwards_to_v2():
        with guard(name), summaries.forwarding_scope(name, family) as tag:
            forward(_v2(), tag, summaries.forwarded_step())
        return tf.constant(b"")
    if summaries.skip_summary() or _tf.in_xla():
        return tf.constant("")
    if collections is None and control_flow.in_dataset():
        detail = "no Session can fetch a summary made inside a Dataset's function: log its elements"
        report(name, Fault("dataset", detail, error=None))
    graph_of = [data] if tf.is_tensor(data) else None
    with guard(name), _scope(name, family, None, graph_of) as (tag, scope):
        with guard(tag):
            summary = build(GraphCall(tag), scope)
            summaries.collect(summary, collections, [v1.GraphKeys.SUMMARIES])
            return summary
        return _nothing(collections, scope)
    return _nothing(collections)


@contextlib.contextmanager
def _scope(name: str, *rest: object) -> Iterator[tuple[str, str]]:
    """Stock's tag and name scope. In this API a tag must also be a valid name for an op."""
    with contextlib.ExitStack() as stack:
        try:
            entered = stack.enter_context(summaries.summary_scope(name, *rest))
        except ValueError:
            valid = re.sub(r"[^A-Za-z0-9_./-]", "_", f"summary_{name}")
            entered = stack.enter_context(summaries.summary_scope(valid, *rest))
            report(name, Fault("name", "no op can have this name", f"used '{entered[0]}'"))
        yield entered


def _as_op(
    build: Callable[..., Tensor],
    convert: Callable[[Call, TensorLike], Tensor],
    tag: TensorLike,
    data: TensorLike,
    name: str,
    *destination: Tensor,
) -> Tensor:
    known = tf.get_static_value(tag) if tf.is_tensor(tag) else tag
    subject = name if known is None else tf.compat.as_str_any(known)
    summary = None
    with guard(subject), v1.name_scope(name) as scope:
        if destination and not tf.executing_eagerly():
            destination = destination[0], tf.convert_to_tensor(destination[1], dtype_hint=tf.int64)
        summary = build(
            tag if known is None else subject, convert(GraphCall(subject), data), scope, destination
        )
    summary = tf.constant("") if summary is None else summary
    if destination:
        return None if tf.executing_eagerly() else summary.op
    return summary


def _reachable(summary: TensorLike) -> TensorLike | None:
    found = control_flow.bring_out(summary, "") if _tf.is_tensor(summary) else summary
    if found is None:
        detail = "a summary made inside a loop, branch or function cannot be merged outside it"
        report(summary.op.name, Fault("control flow", f"{detail}: return its tensor, and log that"))
    return found


def _static_count(call: Call, max_outputs: TensorLike) -> int:
    limit = coerce.count(call, "max_outputs", max_outputs, 1)
    if tf.is_tensor(limit):
        raise Fault("max_outputs", "max_outputs must be known when the graph is built")
    return limit


def _nothing(collections: Collections, scope: str | None = None) -> Tensor:
    """An empty `Summary`, collected like any other so that `merge_all()` is not None."""
    summary = tf.constant("", name=scope or "Const")
    summaries.collect(summary, collections, [v1.GraphKeys.SUMMARIES])
    return summary
