"""What stands behind a v1 `FileWriter`: an event file of ours, or a Session's own writer."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

from .._core.guard import Fault, guard, report
from .._live import flushing, lag, writer_thread
from .._live.event_file import EventFile
from .._live.sink import Backlog, Sink, events_of
from .._tf import summaries, v1, wrappers
from .._tf.types import Proto
from . import trackers


class EventWriter:
    """What a stock `FileWriter` expects of its `event_writer`.

    Attributes:
        added: how many events it has been given.
        muted: the threads whose events are only for trackers to hear, and not for the file.
    """

    def __init__(self, logdir: str, file: EventFile) -> None:
        self.file = file
        self.added = 0
        self.muted: set[int] = set()
        self._logdir = logdir
        self._tracked: Any = None
        flushing.adopt(file, owner=self)

    def announce(self, *settings: object) -> None:
        """Makes what a tracker has put in the place of stock's `EventFileWriter`."""
        wrapped = summaries.writer_v1.EventFileWriter
        with trackers.warn_on_error():
            parts = (getattr(wrapped, name, None) for name in ("__init__", "add_event"))
            if any(map(wrappers.is_foreign, (wrapped, *parts))):
                self._tracked = summaries.closed_event_writer(wrapped, self._logdir, *settings)

    def is_overheard(self) -> bool:
        return self._tracked is not None and wrappers.is_foreign(type(self._tracked).add_event)

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Proto) -> None:
        if threading.get_ident() not in self.muted:
            self.write(event)
        self._repeat("add_event", event)

    def write(self, event: Proto) -> None:
        self.added += 1
        if self.file.closed:
            report(self._logdir, Fault("closed", "the writer is closed", error=None))
        else:
            serialized = event.SerializeToString()
            put = functools.partial(self.file.put, serialized)
            writer_thread.hand_over(put, [self.file], len(serialized))
            if self.file.is_local:  # stock uploads a remote file only every `flush_secs`
                lag.after_eager_call(self.file)

    def flush(self) -> None:
        flushing.flush(self.file)
        self._repeat("flush")

    def close(self) -> None:
        flushing.close(self.file)
        self._repeat("close")

    def reopen(self) -> None:
        self.file.open()

    def _repeat(self, method: str, *args: object) -> None:
        if self._tracked is not None:
            with trackers.warn_on_error():
                getattr(self._tracked, method)(*args)


class StockEvents(Sink):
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
