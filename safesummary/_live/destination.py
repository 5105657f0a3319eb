"""Which writer a summary goes to, and the warning for one that has none."""

from __future__ import annotations

import threading
import weakref

from .. import _tf
from .._core.guard import Fault, report
from .._tf import calls, summaries, tf
from .._tf.types import SummaryWriter, Tensor
from . import flusher, ring
from .sink import Sink, StockSink

_threads_with_writer: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Destination:
    """For a traced summary: the default writer of each call, or else the one it was traced with.

    A writer that the function itself makes the default always wins.
    """

    def __init__(self, sink: Sink | None, follows_call: bool) -> None:
        self.sink, self.follows_call = sink, follows_call


def current() -> Destination:
    writer, sink, (*_, graph) = summaries.default_writer(), default_sink(), calls.enclosing_graphs()
    if not isinstance(sink, StockSink):
        return Destination(sink, writer not in _tf.attached(graph, "writers"))
    chosen = Destination(sink, False)

    def decide() -> None:
        # Stock does not say who made it the default, but its `as_default()` ends in a flush.
        flushed = any(op.type == "FlushSummaryWriter" for op in graph.get_operations())
        for each, owner in undecided:
            each.follows_call = summaries.default_writer() is owner and not flushed
        undecided.clear()

    undecided = _tf.attached(graph, "undecided")
    if not _tf.in_xla() and not tf.distribute.has_strategy():
        if not undecided:
            calls.when_traced(graph, decide)
        undecided.append((chosen, writer))
    return chosen


def default_sink() -> Sink | None:
    writer = summaries.default_writer()
    if writer is not None and not hasattr(writer, "_safesummary_sink"):
        with tf.init_scope():
            writer._safesummary_sink = StockSink(writer, ring.drain)
        flusher.start_timer()
    return writer and writer._safesummary_sink


def default_token() -> Tensor:
    sink = default_sink()
    return _tf.constant(sink.number if sink else 0, tf.int32)


def set_default(writer: SummaryWriter, entering: bool) -> None:
    """Sets this thread's default writer, on entering or leaving an `as_default()`."""
    summaries.state().writer, graph = writer, calls.function_graph()
    if graph is not None:
        chosen = _tf.attached(graph, "writers")
        chosen.append(writer) if entering else chosen[-1:] and chosen.pop()
    elif writer is None:
        _threads_with_writer.discard(threading.current_thread())
    else:
        _threads_with_writer.add(threading.current_thread())


def ignored(tag: object) -> None:
    """A summary has no writer. That is only news if the program has one that it cannot reach."""
    if tf.executing_eagerly():
        others = [t for t in list(_threads_with_writer) if t is not threading.current_thread()]
        if (
            any(thread.is_alive() for thread in others)
            and summaries.state().is_recording is not False
        ):
            detail = "this thread has no default writer, though another has: use as_default() here"
            report(str(tag), Fault("no writer", detail, error=None))
        return
    graph = calls.function_graph()
    if graph is None or _tf.in_session_graph() or _tf.building_for_export():
        return
    unlogged = _tf.attached(graph, "unlogged")

    def before_call() -> None:
        if summaries.default_writer() is not None:
            detail = (
                "its tf.function was traced with no default writer: set one before the first call"
            )
            for each in unlogged:
                report(each, Fault("no writer", detail, error=None))

    if not unlogged:
        _tf.on_every_call(before_call)
    unlogged.append(str(tag))
