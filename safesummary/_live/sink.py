"""Where events go. Every sink is flushed on a timer and finished at exit."""

from __future__ import annotations

import itertools
import time
import weakref
from typing import Callable, NamedTuple

from .. import _tf
from .._core.guard import guard
from .._tf import summaries, tf
from .._tf.types import SummaryWriter
from .record import Record

_numbers = itertools.count(1)
_by_number: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()


class Overview(NamedTuple):
    step: int
    time: float
    bad_tags: int
    written: bool = False


class Sink:
    """Takes serialized events.

    Attributes:
        run: the log directory, by which the ledger and the messages know it.
        number: stands for it inside a graph.
        resumed: whether the directory already held a log.
        period: the seconds between two flushes by the timer.
        withheld: by tag, the latest masked record of a scalar that may yet have to be written.
        overview: the roll-up's latest point, once the run has had non-finite values.
    """

    def __init__(self, run: str, period: float) -> None:
        self.run, self.number = run, next(_numbers)
        self.period, self.due = period, time.monotonic() + period
        self.withheld: dict[str, Record] = {}
        self.overview: Overview | None = None
        self.closed = self.resumed = False
        _by_number[self.number] = self

    def put(self, event: bytes, *companions: bytes) -> None:
        """Takes one record: the program's event, which may be empty, and ours beside it."""
        raise NotImplementedError

    def flush_if_full(self) -> None:
        """Keeps `max_queue`, after the records of one call."""

    def flush(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The last flush. What cannot be written now is counted as dropped."""
        self.flush()


class StockSink(Sink):
    """A writer of TensorFlow's own. It keeps its own queue, and does not tell its directory."""

    def __init__(self, writer: SummaryWriter, before_flush: Callable[[], None]) -> None:
        super().__init__("", 1.0)
        self.run = f"stock writer {self.number}"
        self._handle, self._writer = summaries.handle(writer), weakref.ref(writer)
        weakref.finalize(writer, setattr, self, "closed", True).atexit = False
        owner, flush = self._writer, type(writer).flush

        def flush_everything() -> object:  # closing it and leaving `as_default()` come here too
            if _tf.in_xla():
                return tf.no_op()
            if tf.executing_eagerly():
                before_flush()
            return flush(owner())

        writer.flush = _tf.without_autograph(flush_everything)

    def put(self, event: bytes, *companions: bytes) -> None:
        with guard(self.run, "writer"), _tf.eagerly(), tf.device("cpu:0"):
            for each in filter(None, (event, *companions)):
                summaries.gen_summary_ops.import_event(self._handle, each)

    def flush(self) -> None:
        if not (self.closed or getattr(self._writer(), "_closed", False)):
            with guard(self.run, "writer", "carried on"), _tf.eagerly(), tf.device("cpu:0"):
                summaries.gen_summary_ops.flush_summary_writer(self._handle)


def numbered(number: int) -> Sink | None:
    return _by_number.get(number)


def everyone() -> list[Sink]:
    return [sink for sink in (ref() for ref in _by_number.valuerefs()) if sink is not None]


def sinks() -> list[Sink]:
    """Those that are open, oldest first."""
    return [sink for sink in everyone() if not sink.closed]
