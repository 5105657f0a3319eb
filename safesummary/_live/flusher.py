"""Gets summaries to the disk: on a timer, before stopping a diverged run, and at exit."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
import weakref

from .._core import ledger
from .._core.guard import guard
from .._tf.context import keep_runtime
from . import ring
from .deliver import settle
from .event_file import EventFile
from .sink import Sink, everyone, sinks

_TICK_SECONDS = 0.1


class _Timer(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="safesummary", daemon=True)
        self.stopped = threading.Event()

    def run(self) -> None:
        while not self.stopped.wait(_TICK_SECONDS):
            self._flush_what_is_due()

    def _flush_what_is_due(self) -> None:
        due = [sink for sink in everyone() if time.monotonic() >= sink.due]
        # Only `strict` lets an error out, and the program's own next flush will meet it again.
        with contextlib.suppress(Exception), guard("flush"):
            if due:
                ring.drain()
            for sink in due:
                sink.due = time.monotonic() + sink.period
                settle(sink)
                if isinstance(sink, EventFile):  # a stock writer keeps its own time
                    sink.flush()


_timer = _Timer()


def start_timer() -> None:
    with ledger.lock:
        if _timer.ident is None:
            _timer.start()
            if multiprocessing.current_process().name != "MainProcess":
                # A forked worker runs these when it ends, but no `atexit` handler.
                multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def adopt(owner: object, file: EventFile) -> None:
    """Flushes `file` on the timer, and closes it as soon as `owner` is gone."""
    weakref.finalize(owner, _close_quietly, file).atexit = False
    start_timer()


def flush(sink: Sink, drain: bool = True) -> None:
    if drain:
        ring.drain()
    # A pool ends its workers with a signal, so there any flush may be the last.
    settle(sink, last=multiprocessing.current_process().daemon)
    sink.flush()


def close(sink: Sink) -> None:
    ring.drain()
    settle(sink, last=True)
    sink.close()


def stop_if_diverged(run: str) -> None:
    """Raises `Diverged`, with the logs flushed, if `run` has a verdict."""
    if ledger.must_stop(run):
        for sink in sinks():
            settle(sink, last=sink.run == run)
            flush(sink)
        ledger.stop(run)


def _close_quietly(sink: Sink) -> None:
    with guard(sink.run, "writer", "carried on", lenient=True):
        close(sink)


@atexit.register
def _at_exit() -> None:
    _timer.stopped.set()
    if _timer.is_alive():
        _timer.join()
    for sink in everyone():
        if isinstance(sink, EventFile) or not sink.closed:
            _close_quietly(sink)


def _in_forked_child() -> None:
    global _timer
    _timer = _Timer()
    ring.forget()
    keep_runtime()
    for sink in everyone():
        sink.withheld, sink.overview = {}, None
        if isinstance(sink, EventFile):
            sink.forget()  # or it would write its parent's events again


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
