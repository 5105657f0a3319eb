"""The v1 `FileWriter` that never raises, and through which Python learns what a Session saw."""

from __future__ import annotations

import os
from typing import Any, Callable

from .. import _tf
from .._core import ledger, options, tags
from .._core.guard import Fault, guard, report
from .._live import event_file, flusher
from .._tf import summaries, v1

_Stock = summaries.SummaryToEventTransformer


def _guarded(add: Callable[..., None]) -> Callable[..., None]:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        with guard(self.get_logdir(), add.__name__):
            add(self, *args, **kwargs)

    method.__name__, method.__doc__ = add.__name__, add.__doc__
    return method


def _observe(summary: Any, step: int | None) -> None:
    """Enters the records of a summary. The graph that made them has given any warning."""
    counts: dict[str, list[int]] = {}
    for value in summary.value:
        companion = tags.parse(value.tag)
        if companion is None:
            counts.setdefault(tags.owner(value.tag), [0, 0, 0])
        elif companion.leaf in tags.KINDS:
            kinds = counts.setdefault(companion.tag, [0, 0, 0])
            kinds[tags.KINDS.index(companion.leaf)] = int(value.simple_value)
    for tag, kinds in counts.items():
        ledger.observe("", tag, step, ledger.Tally(0, *kinds))
        if any(kinds):
            ledger.count_unwritten(tag, kinds, -1)


class _EventWriter:
    """What a stock `FileWriter` expects of its `event_writer`."""

    def __init__(self, logdir: str, suffix: str, period: float) -> None:
        self._file = event_file.EventFile(logdir, suffix, period, _tf.user_line())
        flusher.when_collected(self, self._file.finish)
        self.reopen()

    def get_logdir(self) -> str:
        return self._file.logdir

    def add_event(self, event: Any) -> None:
        if self._closed:
            report(self._file.logdir, Fault("closed", "the writer is closed", error=None))
        else:
            self._file.append(event.SerializeToString())

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._closed = True
        self._file.finish()

    def reopen(self) -> None:
        self._closed = False
        self._file.flush(create=True)


class FileWriter(v1.summary.FileWriter):
    """Survives a full disk and a lost or unwritable directory.

    `install()` puts these methods on stock's class, so none of them may use `super()`.
    """

    def __init__(
        self,
        logdir: Any,
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
        session: Any = None,
    ) -> None:
        logdir = os.fsdecode(logdir) if isinstance(logdir, (bytes, os.PathLike)) else logdir
        if session is not None or options.current().disable:
            summaries.stock(v1.summary.FileWriter.__init__)(
                self, logdir, graph, max_queue, flush_secs, graph_def, filename_suffix, session
            )
            return
        period = event_file.flush_period(str(logdir), max_queue, flush_secs)
        events = _EventWriter(str(logdir), filename_suffix or "", period)
        self._closed = False
        with guard(logdir, "add_graph"):
            _Stock.__init__(self, events, graph, graph_def)
            return
        _Stock.__init__(self, events)

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """Writes a `Summary`, serialized or not, and raises `Diverged` if it ends the run."""
        if options.current().disable:
            return _Stock.add_summary(self, summary, global_step)
        with guard(self.get_logdir(), "add_summary"):
            summary = v1.Summary.FromString(summary) if isinstance(summary, bytes) else summary
            _Stock.add_summary(self, summary, global_step)
            _observe(summary, None if global_step is None else int(global_step))
        if ledger.must_stop():
            self.flush()
            flusher.stop_if_diverged()

    add_graph = _guarded(_Stock.add_graph)
    add_meta_graph = _guarded(_Stock.add_meta_graph)
    add_run_metadata = _guarded(_Stock.add_run_metadata)
    add_session_log = _guarded(_Stock.add_session_log)


class FileWriterCache(v1.summary.FileWriterCache):
    """Stock's cache of one writer a directory, filled with safe writers."""

    @staticmethod
    def get(logdir: Any) -> Any:
        with FileWriterCache._lock:
            if logdir not in FileWriterCache._cache:
                FileWriterCache._cache[logdir] = FileWriter(logdir, v1.get_default_graph())
            return FileWriterCache._cache[logdir]
