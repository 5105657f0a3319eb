"""Takes a TF2 summary call to the back end that its context allows."""

from __future__ import annotations

import re
from typing import Any, Callable, NamedTuple

from .. import _tf
from .._core import options, tags
from .._core.guard import Fault, guard, report
from .._live import batch, destination, flusher
from .._live.sink import Sink
from .._measure import coerce, parcel
from .._portable.call import Call
from .._tf import summaries, tf
from .._tf.types import Bool, Tensor, TensorLike

LARGE_VARIABLE = 1 << 22
"""Reading a variable may copy it, so one of this size is read only in the steps that record."""


class Summary(NamedTuple):
    """One call's summary, for each back end."""

    parts: Callable[[], list[parcel.Part]]
    """What Python needs of the tensors."""
    receive: Callable[..., bool]
    """Takes the sink, the step, the time and the parts' values. It must hold no tensor."""
    portable: Callable[[Tensor], Tensor]
    """Takes the step, and builds the ops that write."""
    writes: Callable[[], Bool] = lambda: True
    """Whether the payload will be written, as far as a graph can tell without reducing it."""


class Context(NamedTuple):
    call: Call
    options: options.Options
    replica: int


def log(
    name: Any,
    kind: str,
    step: TensorLike,
    prepare: Callable[[Context], Summary],
    data: TensorLike = None,
    compute: Callable[[], None] = lambda: None,
    scope: str | None = None,
) -> Tensor:
    """Logs `prepare()`'s summary where stock would record. Returns whether it did.

    Args:
        data: the user's tensor, if the summary can wait for others to be reduced with them.
        compute: runs first, and its errors are the user's own.
        scope: the name for the result in a graph.
    """
    writer = summaries.state().writer
    if writer is None:
        destination.ignored(name)
        return _tf.constant(False, tf.bool)
    when, replica = summaries.recording(), _tf.replica_id()
    if when is False or (replica and kind not in _MEASURED):
        return _tf.constant(False, tf.bool)
    tag = summaries.full_tag(coerce.name(name, kind)) if kind != "write_summary" else name
    if replica:  # strategies run replica n under a name scope of its own
        tag = tags.on_replica(re.sub(r"(^|(?<=/))replica_\d+/", "", tag, count=1), replica)
    context = Context(Call(tag if isinstance(tag, str) else "write"), options.current(), replica)

    if tf.executing_eagerly():
        written = _live(context, step, prepare, compute, True, False)
        sink = destination.default_sink()
        if sink:
            flusher.stop_if_diverged(sink.run)
        return _tf.constant(bool(written), tf.bool)
    with tf.name_scope(
        re.sub(r"^[^A-Za-z0-9.]|[^\w./-]", ".", scope or kind, flags=re.ASCII)
    ), _tf.unobserved():
        if summaries.is_exportable(writer):
            written = _tf.cond(when, lambda: _portable(context, step, prepare, compute), _skipped)
        else:
            written = _live(
                context, step, prepare, compute, when, _tf.in_xla() or _is_at_hand(data)
            )
            written = tf.identity(written)
    summaries.add_to_summary_ops(written)
    return written


def cannot_leave_xla() -> Fault:
    return Fault("xla", "this summary cannot leave XLA: log it outside the compiled function")


_MEASURED = ("histogram_summary", "scalar_summary", "image_summary", "audio_summary")


def _live(
    context: Context,
    step: TensorLike,
    prepare: Callable[[Context], Summary],
    compute: Callable[[], None],
    when: Bool,
    at_hand: bool,
) -> Bool:
    """Unless its data is `at_hand`, all that a summary computes goes under its own condition."""
    call, prepared = context.call, []

    def measure() -> list[parcel.Part]:
        compute()
        with guard(call.tag), _tf.unobserved():
            at, summary = coerce.step(call, step), prepare(context)
            parts = summary.parts()
            parts = parts if at_hand or when is True else list(map(parcel.resolve, parts))
            prepared.append(summary)
            return [at, *(condition for condition, _ in call.pending), *parts]
        return []

    parts = _tf.only_if(at_hand or when, measure)
    if not prepared:
        return False
    tag, where, chosen = call.tag, call.where or "", context.options
    faults, finish = [fault for _, fault in call.pending], prepared[0].receive

    def receive(sink: Sink | None, time: float, values: list[Any]) -> bool:
        for fault, passed in zip(faults, values[1:]) if faults else ():
            if not passed:
                report(tag, fault, where, chosen)
                if fault.dropped:
                    return False
        return finish(sink, int(values[0]), time, *values[1 + len(faults) :])

    with guard(tag), _tf.unobserved():
        written = batch.submit(parts, receive, when, id(summaries.state().is_recording), tag)
        if written is None and at_hand:
            return _tf.all_of([when, call.passed(), prepared[0].writes()])
        return when if written is None else written
    return False


def _portable(
    context: Context,
    step: TensorLike,
    prepare: Callable[[Context], Summary],
    compute: Callable[[], None],
) -> Tensor:
    compute()
    with guard(context.call.tag):
        if _tf.in_xla():
            raise cannot_leave_xla()
        summaries.handle(summaries.state().writer)  # raises if it cannot be part of this graph
        at, summary = coerce.step(context.call, step), prepare(context)
        return context.call.checked(lambda: summary.portable(at), _skipped)
    return _skipped()


def _is_at_hand(data: TensorLike) -> bool:
    """Whether `data` becomes a tensor for free, and so may as well do that at every step."""
    if _tf.is_tensor(data):
        return not data.dtype.is_complex
    shape = getattr(data, "shape", None) if hasattr(data, "assign") else None
    size = None if shape is None else tf.TensorShape(shape).num_elements()
    return isinstance(data, (int, float)) or (size is not None and size < LARGE_VARIABLE)


def _skipped() -> Tensor:
    return tf.constant(False)
