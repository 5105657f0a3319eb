"""Keeps an optimizer's ops from writing in a Session's run that is skipped.

A cond around them would change their names, their seeds and what can be fetched. So they are built
as ever, and each that writes is then made to wait for one side of a bare `Switch`. TensorFlow runs
nothing behind the side that is not taken, up to a `ControlTrigger`, which lets the program go on.
"""

from __future__ import annotations

from ...._tf import op_order, tf
from ...._tf.training import graphs, variables
from ...._tf.types import Op, Tensor
from ...guarding import cannot_watch
from .. import graph_writes
from ..placement import on_host


def can_end_an_update(op: Op) -> bool:
    """Whether it can be made to do nothing and still run. The second kind counts the updates."""
    return op.type == "NoOp" or graph_writes.adds(op)


def hold_back(skip: Tensor, start: int, last: Op) -> None:
    """The update has the ops from the position `start` on that `last` needs."""
    own = {op for op in op_order.upstream([last], control=True) if graphs.index_of(op) >= start}
    writers = [op for op in own - {last} if _may_write(op)]
    if any(map(graphs.is_in_v1_loop, writers)):
        raise cannot_watch("its optimizer writes in a loop")
    with on_host():
        applied = tf.identity(tf.raw_ops.Switch(data=skip, pred=skip)[0]).op
        over = tf.raw_ops.ControlTrigger()
    op_order.run_after(over, [applied, *(op for op in last.control_inputs if op in own)])
    graphs.replace_control_inputs(
        last, [over, *(op for op in last.control_inputs if op not in own)]
    )
    if graph_writes.adds(last):
        summand = last.inputs[1]
        with on_host():
            taken = tf.raw_ops.Switch(data=summand, pred=skip)[0]
            zero = tf.raw_ops.Switch(data=tf.zeros(summand.shape, summand.dtype), pred=skip)[1]
            graphs.replace_input(last, 1, tf.raw_ops.Merge(inputs=[taken, zero])[0])
    for op in writers:  # last, so that a failure above leaves an update that runs
        op_order.run_after(op, [applied])


def _may_write(op: Op) -> bool:
    takes_a_handle = any(tensor.dtype == tf.resource for tensor in op.inputs)
    is_given_one = takes_a_handle or any(argument.is_ref for argument in op.op_def.input_arg)
    return is_given_one and op.type not in variables.READS
