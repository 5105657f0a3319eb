"""The functions of `tf.compat.v1.summary`. Each returns a serialized `Summary` tensor."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterator

from .. import _tf
from .._core.guard import Fault, guard, report, stands_in_for
from .._live import flusher
from .._measure import coerce, media
from .._portable import protos
from .._portable.call import Call
from .._tf import summaries, tf, v1
from .file_writer import FileWriter, FileWriterCache

__all__ = ["FileWriter", "FileWriterCache", "audio", "histogram", "image", "scalar", "text"]


@stands_in_for("v1.summary.histogram")
def histogram(name: str, values: Any, collections: Any = None, family: str | None = None) -> Any:
    """A histogram of the finite `values`, followed by the fraction that is not finite."""

    def build(call: Call, scope: str) -> Any:
        return protos.histogram(call.tag, coerce.numeric(call, values), scope)

    def forward(api: Any, tag: str, step: Any) -> None:
        api.histogram(tag, values, step)

    return _summarize(name, family, collections, values, build, forward, "HistogramSummary")


@stands_in_for("v1.summary.scalar")
def scalar(name: str, tensor: Any, collections: Any = None, family: str | None = None) -> Any:
    """A number, kept even if it is not finite: programs read their loss back from the proto."""

    def build(call: Call, scope: str) -> Any:
        return protos.scalar(call.tag, coerce.scalar_shaped(call, tensor), scope)

    def forward(api: Any, tag: str, step: Any) -> None:
        api.scalar(tag, tensor, step)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.image")
def image(
    name: str, tensor: Any, max_outputs: int = 3, collections: Any = None, family: str | None = None
) -> Any:
    """The first images of a `[k, height, width, channels]` batch."""

    def build(call: Call, scope: str) -> Any:
        limit = _static_count(call, max_outputs)
        return protos.image(call.tag, coerce.numeric(call, tensor), limit, scope)

    def forward(api: Any, tag: str, step: Any) -> None:
        api.image(tag, tensor, step, max_outputs)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.audio")
def audio(
    name: str,
    tensor: Any,
    sample_rate: Any,
    max_outputs: int = 3,
    collections: Any = None,
    family: str | None = None,
) -> Any:
    """The first clips of a `[k, frames]` or `[k, frames, channels]` batch."""

    def build(call: Call, scope: str) -> Any:
        limit = _static_count(call, max_outputs)
        return protos.audio(call.tag, coerce.numeric(call, tensor), sample_rate, limit, scope)

    def forward(api: Any, tag: str, step: Any) -> None:
        clips = media.with_channels(coerce.numeric(Call(tag), tensor))
        api.audio(tag, clips, sample_rate, step, max_outputs)

    return _summarize(name, family, collections, tensor, build, forward)


@stands_in_for("v1.summary.text")
def text(name: str, tensor: Any, collections: Any = None) -> Any:
    """A string tensor."""
    if summaries.forwards_to_v2():
        _v2().text(name, tensor, summaries.forwarded_step())
        return tf.constant(b"")
    with guard(name):
        return summaries.stock(v1.summary.text)(name, coerce.text(tensor), collections)
    return _nothing(collections)


def histogram_op(tag: Any, values: Any, name: str | None = None) -> Any:
    """Stands in for the `HistogramSummary` op, which older wrappers call directly."""
    return _as_op(protos.histogram, coerce.numeric, tag, values, name or "HistogramSummary")


def scalar_op(tags: Any, values: Any, name: str | None = None) -> Any:
    """Stands in for the `ScalarSummary` op. With a list of tags it stays as it is."""
    if isinstance(tags, (list, tuple)) or len(getattr(tags, "shape", None) or ()) > 0:
        return summaries.stock(summaries.gen_logging_ops.scalar_summary)(tags, values, name)
    return _as_op(protos.scalar, coerce.scalar_shaped, tags, values, name or "ScalarSummary")


def write_histogram_op(
    writer: Any, step: Any, tag: Any, values: Any, name: str | None = None
) -> Any:
    """Stands in for the op behind `tf.contrib.summary.histogram`."""
    name = name or "WriteHistogramSummary"
    return _as_op(protos.histogram, coerce.numeric, tag, values, name, writer, step)


def write_scalar_op(writer: Any, step: Any, tag: Any, value: Any, name: str | None = None) -> Any:
    """Stands in for the op behind `tf.contrib.summary.scalar`."""
    name = name or "WriteScalarSummary"
    return _as_op(protos.scalar, coerce.scalar_shaped, tag, value, name, writer, step)


def _v2() -> Any:
    from . import v2 as api_v2  # it cannot be imported in TensorFlow 1, which never forwards

    return api_v2


def _summarize(
    name: Any,
    family: str | None,
    collections: Any,
    data: Any,
    build: Callable[[Call, str], Any],
    forward: Callable[[Any, str, Any], None],
    default_name: str = "summary",
) -> Any:
    name = coerce.name(name, default_name)
    if summaries.forwards_to_v2():
        with guard(name), summaries.forwarding_scope(name, family) as tag:
            forward(_v2(), tag, summaries.forwarded_step())
        return tf.constant(b"")
    if summaries.skip_summary() or _tf.in_xla():
        return tf.constant("")
    graph_of = [data] if tf.is_tensor(data) else None
    with guard(name), _scope(name, family, None, graph_of) as (tag, scope):
        with guard(tag):
            summary = build(Call(tag), scope)
            summaries.collect(summary, collections, [v1.GraphKeys.SUMMARIES])
            flusher.stop_if_diverged()
            return summary
        return _nothing(collections, scope)
    return _nothing(collections)


@contextlib.contextmanager
def _scope(name: str, *rest: Any) -> Iterator[tuple[str, str]]:
    """Stock's tag and name scope. In this API a tag must also be a valid name for an op."""
    with contextlib.ExitStack() as stack:
        try:
            entered = stack.enter_context(summaries.summary_scope(name, *rest))
        except ValueError:
            valid = re.sub(r"[^A-Za-z0-9_./-]", "_", f"summary_{name}")
            entered = stack.enter_context(summaries.summary_scope(valid, *rest))
            report(name, Fault("name", "no op can have this name", f"used '{entered[0]}'"))
        yield entered


def _as_op(build: Any, convert: Any, tag: Any, data: Any, name: str, *into: Any) -> Any:
    known = tf.get_static_value(tag) if tf.is_tensor(tag) else tag
    subject = name if known is None else tf.compat.as_str_any(known)
    summary = None
    with guard(subject), v1.name_scope(name) as scope:
        if into and not tf.executing_eagerly():
            into = into[0], tf.convert_to_tensor(into[1], dtype_hint=tf.int64)
        summary = build(
            tag if known is None else subject, convert(Call(subject), data), scope, into
        )
    flusher.stop_if_diverged()
    summary = tf.constant("") if summary is None else summary
    if into:
        return None if tf.executing_eagerly() else summary.op
    return summary


def _static_count(call: Call, max_outputs: Any) -> int:
    limit = coerce.count(call, "max_outputs", max_outputs, 1)
    if tf.is_tensor(limit):
        raise Fault("max_outputs", "max_outputs must be known when the graph is built")
    return limit


def _nothing(collections: Any, scope: str | None = None) -> Any:
    """An empty `Summary`, collected like any other so that `merge_all()` is not None."""
    summary = tf.constant("", name=scope or "Const")
    summaries.collect(summary, collections, [v1.GraphKeys.SUMMARIES])
    return summary
