"""Which writer a summary goes to, and the warning for one that has none."""

from __future__ import annotations

import threading
import weakref

from .. import _tf
from .._core.guard import Fault, report
from .._tf import calls, summaries, tf
from .._tf.types import SummaryWriter
from . import flushing
from .layout import Destination
from .sink import Sink
from .stock_sink import StockSink

_threads_with_writer: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class _FunctionWriters:
    """What is known of the writers of one `tf.function` while it is traced."""

    def __init__(self) -> None:
        self.made_default: list[SummaryWriter] = []
        """Those of ours that the function itself has made the default, and not yet left."""
        self.destinations: dict[tuple[Sink | None, bool], Destination] = {}
        self.unlogged: list[str] = []
        """The tags that it would have logged, had there been a writer."""


def current() -> Destination:
    """The destination of a summary that is being traced."""
    writer = summaries.default_writer()
    sink = default_sink()
    *_, graph = calls.enclosing_graphs()
    known = _tf.state_of(graph, _FunctionWriters)
    is_stock = sink is not None and sink.is_stock
    if is_stock:
        may_follow = not _tf.in_xla() and not tf.distribute.has_strategy()
    else:
        may_follow = writer not in known.made_default
    if (sink, may_follow) in known.destinations:
        return known.destinations[sink, may_follow]
    destination = Destination(sink, may_follow and not is_stock)
    known.destinations[sink, may_follow] = destination

    def decide() -> None:
        # Stock does not say who made it the default, but its `as_default()` ends in a flush.
        flushed = any(op.type == "FlushSummaryWriter" for op in graph.get_operations())
        destination.follows_call = summaries.default_writer() is writer and not flushed

    if is_stock and may_follow:
        calls.when_traced(graph, decide)
    return destination


def default_sink() -> Sink | None:
    writer = summaries.default_writer()
    if writer is not None and not hasattr(writer, "_safesummary_sink"):
        with tf.init_scope():
            writer._safesummary_sink = StockSink(writer)
        flushing.adopt(writer._safesummary_sink)
    return writer and writer._safesummary_sink


def set_default(writer: SummaryWriter, entering: bool) -> None:
    """Sets this thread's default writer, on entering or leaving an `as_default()`."""
    summaries.state().writer = writer
    graph = calls.function_graph()
    if graph is not None:
        made_default = _tf.state_of(graph, _FunctionWriters).made_default
        made_default[:] = [*made_default, writer] if entering else made_default[:-1]
    elif writer is None:
        _threads_with_writer.discard(threading.current_thread())
    else:
        _threads_with_writer.add(threading.current_thread())


def warn_if_unreachable(tag: object) -> None:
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
    unlogged = _tf.state_of(graph, _FunctionWriters).unlogged

    def before_call() -> None:
        if summaries.default_writer() is not None:
            detail = (
                "its tf.function was traced with no default writer: set one before the first call"
            )
            for missed in unlogged:
                report(missed, Fault("no writer", detail, error=None))

    if not unlogged:
        _tf.on_every_call(before_call)
    unlogged.append(str(tag))
