"""The v1 `FileWriter` that never raises, and through which Python learns what a Session saw."""

from __future__ import annotations

import copy
import functools
import os
import threading
import time
from typing import Any, Callable

from .._core import options
from .._core.guard import Fault, guard
from .._live import finished_summaries, flushing, writer_thread
from .._live.event_file import EventFile
from .._live.sink import Listener, Sink
from .._tf import summaries, tf, v1, wrappers
from .._tf.types import Graph, Proto, TensorLike
from . import trackers
from .event_writer import EventWriter, StockEvents

Method = Callable[..., None]

_Stock = v1.summary.FileWriter


def _own_events(writer: Any) -> EventWriter | None:
    """A tracker may have put a proxy in `writer.event_writer`."""
    return vars(writer).get("_safesummary_events")


def _sink(writer: Any) -> Sink:
    own = _own_events(writer)
    if own is not None:
        return own.file
    if "_safesummary_sink" not in vars(writer):
        writer._safesummary_sink = StockEvents(writer.event_writer)
    return writer._safesummary_sink


def _whole_step(step: TensorLike) -> int | None:
    """A variable's value comes from the default Session, if it belongs to a graph."""
    if tf.is_tensor(step):
        session = v1.get_default_session()
        if session is not None and getattr(step, "graph", None) is session.graph:
            return int(session.run(step))
    try:
        return None if step is None else int(step.numpy() if tf.is_tensor(step) else step)
    except (TypeError, ValueError, AttributeError, NotImplementedError, OverflowError):
        advice = ", so pass session.run(step)" if tf.is_tensor(step) else ""
        raise Fault("step", f"the step is not a number{advice}", error=TypeError) from None


def add_summary(
    stock: Method, self: Any, summary: Proto | bytes, global_step: TensorLike = None
) -> None:
    """Runs `stock`, with any tracker's wrappers, and then judges what it has written."""
    with guard(self.get_logdir(), "add_summary"):
        parsed = finished_summaries.parse(summary)
        step = _whole_step(global_step)
        # Stock strips repeated metadata from the summary that it is given.
        given = summary if isinstance(summary, bytes) else copy.copy(parsed)
        own = _own_events(self)
        if own is not None and _is_tracked(self, own):
            _add_tracked(lambda: stock(self, given, step), own, parsed, step)
            _repeat_companions(self, own, _judge(own.file, parsed, step, Listener()))
        else:
            with wrappers.as_stock():
                stock(self, given, step)
            _judge(_sink(self), parsed, step, None)
        flushing.raise_pending(_sink(self))


def add_other(stock: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """For a graph, and whatever else is no summary."""
    with guard(self.get_logdir(), stock.__name__), wrappers.as_stock():
        stock(self, *args, **kwargs)


def _judge(sink: Sink, summary: Proto, step: int | None, listener: Listener | None) -> list[bytes]:
    """Gives the events that this adds to the file, if there is a `listener` for them."""
    settings = options.current()
    called_at = time.time()

    def job() -> None:
        with sink.heard_by(listener):
            finished_summaries.notice(sink, summary, step, called_at, settings)

    if not sink.closed:
        wait = settings.waits_for_records or listener is not None
        writer_thread.hand_over(job, [sink], summary.ByteSize(), wait)
    return listener.companions if listener else []


def _is_tracked(writer: Any, own: EventWriter) -> bool:
    methods = _Stock.add_summary, getattr(_Stock.add_summary, "__stock__", _Stock.add_summary)
    is_wrapped = any(map(wrappers.is_foreign, methods))
    return is_wrapped or writer.event_writer is not own or own.is_overheard()


def _add_tracked(
    add: Callable[[], None], own: EventWriter, summary: Proto, step: int | None
) -> None:
    """If a tracker fails before the summary has got past it, the summary is still written."""
    before = own.added
    with trackers.warn_on_error(), wrappers.as_stock():
        add()
        return
    if own.added == before:
        own.write(v1.Event(wall_time=time.time(), step=step, summary=summary))


def _repeat_companions(writer: Any, own: EventWriter, events: list[bytes]) -> None:
    own.muted.add(threading.get_ident())
    try:
        for tag, number, step in trackers.nonfinite_scalars(events):
            value = v1.Summary.Value(tag=tag, simple_value=number)
            with trackers.warn_on_error(), wrappers.as_stock():
                _Stock.add_summary(writer, v1.Summary(value=[value]), step)
    finally:
        own.muted.discard(threading.get_ident())


def _method(safe: Method, name: str) -> Method:
    """The drop-in's method. It looks stock's up at each call, since a tracker may wrap that."""

    @functools.wraps(getattr(summaries.SummaryToEventTransformer, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        stock = getattr(_Stock, name)
        if options.current().disable:
            return stock(self, *args, **kwargs)
        return safe(stock, self, *args, **kwargs)

    return method


class FileWriter(_Stock):  # type: ignore[misc,valid-type]
    """Survives a full disk and a lost or unwritable directory.

    `install()` puts this `__init__` on stock's class, so it may not use `super()`.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        graph: Graph | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Proto | None = None,
        filename_suffix: str | None = None,
        session: v1.Session | None = None,
    ) -> None:
        logdir = os.fsdecode(logdir) if isinstance(logdir, (bytes, os.PathLike)) else logdir
        if session is not None or options.current().disable:
            summaries.stock(v1.summary.FileWriter.__init__)(
                self, logdir, graph, max_queue, flush_secs, graph_def, filename_suffix, session
            )
            return
        file = EventFile(str(logdir), filename_suffix or "", max_queue, flush_secs)
        events = EventWriter(str(logdir), file)
        self._safesummary_events = events
        events.announce(max_queue, flush_secs, filename_suffix)
        self._closed = False
        with guard(logdir, "add_graph"):
            summaries.SummaryToEventTransformer.__init__(self, events, graph, graph_def)
            return
        summaries.SummaryToEventTransformer.__init__(self, events)

    add_summary = _method(add_summary, "add_summary")
    add_graph = _method(add_other, "add_graph")
    add_meta_graph = _method(add_other, "add_meta_graph")
    add_run_metadata = _method(add_other, "add_run_metadata")
    add_session_log = _method(add_other, "add_session_log")


class FileWriterCache(v1.summary.FileWriterCache):
    """Stock's cache of one writer a directory, filled with safe writers."""

    @staticmethod
    def get(logdir: str | os.PathLike[str]) -> Any:
        with summaries.cached_writers() as cache:
            if logdir not in cache:
                cache[logdir] = FileWriter(logdir, v1.get_default_graph())
            return cache[logdir]
