"""The v1 `FileWriter` that never raises, and through which Python learns what a Session saw."""

from __future__ import annotations

import copy
import functools
import os
import time
import weakref
from typing import Any, Callable

from .._core import options
from .._core.guard import Fault, guard, report
from .._live import finished_summaries, flushing, writer_thread
from .._live.event_file import EventFile
from .._live.sink import Backlog, Sink, events_of
from .._tf import summaries, tf, v1
from .._tf.types import Graph, Proto, TensorLike

_Stock = summaries.SummaryToEventTransformer


def _guarded(add: Callable[..., None]) -> Callable[..., None]:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        with guard(self.get_logdir(), add.__name__):
            add(self, *args, **kwargs)

    method.__name__, method.__doc__ = add.__name__, add.__doc__
    return method


class _EventWriter:
    """What a stock `FileWriter` expects of its `event_writer`."""

    def __init__(self, logdir: str, file: EventFile) -> None:
        self._logdir, self.file = logdir, file
        flushing.adopt(file, owner=self)

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Proto) -> None:
        if self.file.closed:
            report(self._logdir, Fault("closed", "the writer is closed", error=None))
        else:
            serialized = event.SerializeToString()
            put = functools.partial(self.file.put, serialized)
            writer_thread.hand_over(put, [self.file], len(serialized))

    def flush(self) -> None:
        flushing.flush(self.file)

    def close(self) -> None:
        flushing.close(self.file)

    def reopen(self) -> None:
        self.file.open()


class _StockEvents(Sink):
    """The `event_writer` of a `FileWriter` that shares a Session's writer."""

    is_stock = True

    def __init__(self, events: Any) -> None:
        self._events = weakref.proxy(events)
        super().__init__(events.get_logdir(), max_queue=0, period=1.0)
        weakref.finalize(events, setattr, self, "closed", True)

    def flush(self) -> None:
        super().flush()
        if not self.closed:
            self._events.flush()

    def _store(self, records: Backlog) -> None:
        events = list(events_of(records))
        records.clear()
        with guard(self.run, "writer"):
            for event in events:
                self._events.add_event(v1.Event.FromString(event))


def _sink(events: Any) -> Sink:
    if not hasattr(events, "file"):
        events.file = _StockEvents(events)
    return events.file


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


class FileWriter(v1.summary.FileWriter):
    """Survives a full disk and a lost or unwritable directory.

    `install()` puts these methods on stock's class, so none of them may use `super()`.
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
        events = _EventWriter(str(logdir), file)
        self._closed = False
        with guard(logdir, "add_graph"):
            _Stock.__init__(self, events, graph, graph_def)
            return
        _Stock.__init__(self, events)

    def add_summary(self, summary: Proto | bytes, global_step: TensorLike = None) -> None:
        """Writes a `Summary`, serialized or not, and raises `Diverged` if it ends the run."""
        if options.current().disable:
            return _Stock.add_summary(self, summary, global_step)
        with guard(self.get_logdir(), "add_summary"):
            parsed, step = finished_summaries.parse(summary), _whole_step(global_step)
            _Stock.add_summary(self, copy.copy(parsed), step)  # it strips repeated metadata
            sink = _sink(self.event_writer)
            if not sink.closed:
                settings, size = options.current(), parsed.ByteSize()
                notice = functools.partial(
                    finished_summaries.notice, sink, parsed, step, time.time(), settings
                )
                writer_thread.hand_over(notice, [sink], size, settings.is_prompt)
            flushing.raise_pending(sink)

    add_graph = _guarded(_Stock.add_graph)
    add_meta_graph = _guarded(_Stock.add_meta_graph)
    add_run_metadata = _guarded(_Stock.add_run_metadata)
    add_session_log = _guarded(_Stock.add_session_log)


class FileWriterCache(v1.summary.FileWriterCache):
    """Stock's cache of one writer a directory, filled with safe writers."""

    @staticmethod
    def get(logdir: str | os.PathLike[str]) -> Any:
        with summaries.cached_writers() as cache:
            if logdir not in cache:
                cache[logdir] = FileWriter(logdir, v1.get_default_graph())
            return cache[logdir]
