"""Proves, once in a process, that what a traced function sends does arrive.

The way out of a graph leans on TensorFlow's private parts, which a later release may move.
"""

from __future__ import annotations

import functools

from ... import _tf
from ..._core import ledger, options
from ..._core.guard import explain, swallowed
from ..._core.signals import raised_by_handler
from ..._tf import devices, private_variables, summaries, tf
from .. import writer_thread
from ..pending import Message, Pending
from ..record import Series
from . import batch, function


@functools.lru_cache(maxsize=None)
def works() -> bool:
    """Whether a traced function can be given a carrier."""
    try:
        problem = None if _arrivals() == [1, 2] else "a trial summary did not arrive"
    except Exception as error:
        if raised_by_handler(error):
            raise
        problem = explain(error)
    if problem:
        swallowed.append(("probe", True, problem))
        ledger.say(
            f"summaries cannot leave a tf.function in the usual way on TensorFlow {_tf.VERSION} "
            f"({problem}). They are built from plain ops, which is slower and cannot be done "
            "under XLA, and `watch` does not see traced steps."
        )
    return not problem


def _arrivals() -> list[int]:
    arrived: list[int] = []
    series = Series("probe", b"", options.Options())

    def send(number: int) -> None:
        message = Message(
            lambda _, found: arrived.append(int(found[0])), tf.constant(number, tf.int64)
        )
        batch.Batch.current().add(Pending(series, message))

    def outer() -> None:
        send(1)
        tf.function(lambda: send(2), autograph=False)()

    # The empty graph hides the function being traced, whose XLA or strategy ours would inherit.
    with tf.init_scope(), tf.Graph().as_default(), _tf.eagerly(), summaries.with_writer(None):
        # A ring makes its variables only before a call, where a failure would end the program.
        private_variables.create(0, devices.HOST)
        traced = tf.function(outer, autograph=False).get_concrete_function()
        if not _tf.state_of(traced.graph, function.LoggingFunction).unbuilt:
            with tf.device(None), tf.device("cpu:0"):
                traced()
    writer_thread.catch_up()
    return arrived
