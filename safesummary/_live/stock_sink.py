"""A TF2 writer of TensorFlow's own, as a sink for the drop-in's summaries."""

from __future__ import annotations

import functools
import weakref

from .. import _tf
from .._core.guard import guard
from .._tf import summaries, tf
from .._tf.types import SummaryWriter
from . import queued, writer_thread
from .deliver import settle
from .relay import RelayingSink
from .sink import Backlog, events_of


class StockSink(RelayingSink):
    """The sink of one stock writer, whose `flush` it replaces with one that waits for us."""

    is_stock = True

    def __init__(self, writer: SummaryWriter) -> None:
        self._handle = summaries.handle(writer)
        self._writer = weakref.ref(writer)
        super().__init__("", max_queue=0, period=1.0)
        self.run = f"stock writer {self.number}"  # it does not tell its directory
        weakref.finalize(writer, setattr, self, "closed", True).atexit = False
        owner = self._writer
        stock_flush = type(writer).flush

        def flush() -> object:  # closing the writer and leaving `as_default()` come here too
            if _tf.in_xla():
                return tf.no_op()
            if tf.executing_eagerly():
                queued.finish_quietly()
                writer_thread.hand_over(functools.partial(settle, self), [self], wait=True)
                self.raise_error()
            return stock_flush(owner())

        writer.flush = _tf.without_autograph(flush)

    def flush(self) -> None:
        super().flush()
        if not (self.closed or summaries.is_closed(self._writer())):
            with guard(self.run, "writer", "carried on"), _tf.eagerly(), tf.device("cpu:0"):
                tf.raw_ops.FlushSummaryWriter(writer=self._handle)

    def _store(self, records: Backlog) -> None:
        events = list(events_of(records))
        records.clear()
        with guard(self.run, "writer"), _tf.eagerly(), tf.device("cpu:0"):
            for event in events:
                tf.raw_ops.ImportEvent(writer=self._handle, event=event)
