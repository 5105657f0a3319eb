"""Takes a TF2 summary call to the back end that its context allows."""

from __future__ import annotations

import re
from typing import Any, Callable

from .. import _tf
from .._core import options, tags
from .._core.guard import guard
from .._live import destination, eager, flushing, queued, traced
from .._live.pending import Pending
from .._measure import coerce, packing
from .._portable.call import Call
from .._tf import summaries, tf
from .._tf.types import Bool, Tensor, TensorLike
from . import trackers
from .kinds import Context, Summary, refuse_in_xla

LARGE_VARIABLE = 1 << 22
"""Reading a variable may copy it, so one of this size is read only in the steps that record."""

_MEASURED = ("histogram_summary", "scalar_summary", "image_summary", "audio_summary")


def log(
    name: Any,
    kind: str,
    step: TensorLike,
    make: Callable[[Context], Summary],
    data: TensorLike = None,
    compute: Callable[[], None] = lambda: None,
    scope: str | None = None,
) -> Tensor:
    """Logs the summary that `make` gives, where stock would record. Returns whether it did.

    Args:
        data: the user's tensor, if the summary can wait for others to be reduced with them.
        compute: runs first, and its errors are the user's own.
        scope: the name for the result in a graph.
    """
    writer = summaries.state().writer
    if writer is None:
        destination.warn_if_unreachable(name)
        return _tf.constant(False, tf.bool)
    recorded = summaries.recording()
    replica = _tf.replica_id()
    if recorded is False or (replica and kind not in _MEASURED):
        return _tf.constant(False, tf.bool)
    tag = summaries.full_tag(coerce.name(name, kind)) if kind != "write_summary" else name
    if replica:  # strategies run replica n under a name scope of its own
        tag = tags.on_replica(re.sub(r"(^|(?<=/))replica_\d+/", "", tag, count=1), replica)
    context = Context(Call(tag if isinstance(tag, str) else "write"), options.current(), replica)
    request = _Request(context, step, make, compute)

    if tf.executing_eagerly():
        return _tf.constant(request.log_eagerly(), tf.bool)
    scope = re.sub(r"^[^A-Za-z0-9.]|[^\w./-]", ".", scope or kind, flags=re.ASCII)
    with tf.name_scope(scope), _tf.without_op_callbacks():
        if summaries.is_exportable(writer) or not traced.works():
            written = _tf.cond(recorded, request.write_in_graph, _skipped)
        else:
            written = tf.identity(request.trace(recorded, _tf.in_xla() or _is_free(data)))
    summaries.add_to_summary_ops(written)
    return written


class _Request:
    """One call that is to be logged, with a method for each back end."""

    def __init__(
        self,
        context: Context,
        step: TensorLike,
        make: Callable[[Context], Summary],
        compute: Callable[[], None],
    ) -> None:
        self._context = context
        self._step = step
        self._make = make
        self._compute = compute
        self._call = context.call
        self._guard = guard(context.call.tag)

    def log_eagerly(self) -> bool:
        self._compute()
        queued.finish()  # so that the error of a queued op is not taken for this summary's
        sink = None
        written = False
        with self._guard, _tf.without_op_callbacks():
            step = coerce.step(self._call, self._step)
            summary = self._make(self._context)
            sink = destination.default_sink()
            assert sink is not None
            pending = Pending(summary.series, summary.payload(), step)
            written = eager.log(pending, sink, trackers.this_thread.listener)
        if sink:
            flushing.raise_pending(sink)
        return written

    def trace(self, recorded: Bool, is_free: bool) -> Bool:
        """Unless its data `is_free`, all that the summary computes goes under its own condition."""
        call = self._call
        made = []

        def prepare() -> list[Any]:
            self._compute()
            with self._guard:
                step = coerce.step(call, self._step)
                summary = self._make(self._context)
                payload = summary.payload()
                is_in_branch = not is_free and recorded is not True
                fields = list(map(packing.reduce_now, payload) if is_in_branch else payload)
                made.append((summary, type(payload)))
                return [step, [condition for condition, _ in call.pending], fields]
            return []

        prepared = _tf.only_if(is_free or recorded, prepare)
        if not made:
            return False
        [(summary, payload_type)] = made
        step, conditions, fields = prepared
        checks = [(condition, fault) for condition, (_, fault) in zip(conditions, call.pending)]
        record_if = id(summaries.state().is_recording)
        line = call.where or ""
        with self._guard:
            payload = payload_type(*fields)
            traced.add(Pending(summary.series, payload, step, recorded, record_if, checks, line))
            return (
                _tf.all_of([recorded, call.passed(), summary.will_write()]) if is_free else recorded
            )
        return False

    def write_in_graph(self) -> Tensor:
        self._compute()
        with self._guard:
            refuse_in_xla()
            summaries.handle(summaries.state().writer)  # raises if it cannot be part of this graph
            step = coerce.step(self._call, self._step)
            summary = self._make(self._context)
            return self._call.checked(lambda: summary.write_in_graph(step), _skipped)
        return _skipped()


def _is_free(data: TensorLike) -> bool:
    """Whether `data` becomes a tensor for free, and so may as well do that at every step."""
    if _tf.is_tensor(data):
        return not data.dtype.is_complex
    shape = getattr(data, "shape", None) if hasattr(data, "assign") else None
    size = None if shape is None else tf.TensorShape(shape).num_elements()
    return isinstance(data, (int, float)) or (size is not None and size < LARGE_VARIABLE)


def _skipped() -> Tensor:
    return tf.constant(False)
