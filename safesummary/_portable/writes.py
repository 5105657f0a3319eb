"""TF2 summaries for a writer that is part of the graph, and so is exported or run with it."""

from __future__ import annotations

from .. import _tf
from .._core import options, tags
from .._tf import summaries, tf
from .._tf.types import Int, Op, String, Tensor
from . import unrun
from .call import Call, Point, after, companion


def write(step: Int, tag: String, value: Tensor, metadata: String) -> Op:
    with tf.device("cpu:0"):
        handle = summaries.handle(summaries.default_writer())
        return summaries.gen_summary_ops.write_summary(handle, step, value, tag, metadata)


def write_point(
    call: Call,
    step: Int,
    point: Point,
    metadata: bytes,
    scalars: bytes,
    masked: bool,
    shows_last: bool,
    remedy: str,
) -> Tensor:
    """Writes a point and its companions. Returns whether the point's own value was written."""
    first_replica = not _tf.replica_id()
    bad = tf.reduce_sum(point.nonfinite)
    ran: list[Op] = []
    if _tf.in_session_graph():
        # A branch of `record_if` may rightly never run, whatever its step.
        unrun.note_built(call.tag, None if _tf.in_function() else step)
        ran = call.ran()
    step = tf.convert_to_tensor(step, tf.int64)

    def put_value() -> Tensor:
        return after([write(step, call.tag, point.value, metadata)], True)

    def clean() -> Tensor:
        ops = call.clean() + ([call.rearm()] if shows_last else [])
        if first_replica:
            ops.append(put_value())
            if options.current().fraction == "always":
                fraction = companion(call.tag, tags.FRACTION)
                ops.append(write(step, fraction, tf.zeros([], tf.float32), scalars))
        return after(ops, first_replica)

    def dirty() -> Tensor:
        wanted = first_replica and (not masked or bad < point.size)
        wanted = call.stays_bad() if shows_last else wanted
        written = _tf.cond(wanted, put_value, lambda: tf.constant(False))
        companions = point.companions(call.tag)[: 4 if first_replica else 1]
        with tf.control_dependencies([written, *(write(step, *x, scalars) for x in companions)]):
            return after(call.nonfinite(step, point, remedy), written)

    return after(ran, _tf.cond(bad > 0, dirty, clean))
