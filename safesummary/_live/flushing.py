"""The moments at which the program waits for its logs: a flush, a close, a verdict and the exit."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import sys
import time
import weakref

from .._core import ledger
from .._core.guard import guard
from .._tf import tf
from .._tf.context import keep_runtime
from . import queued, worker, writer_thread
from .deliver import note_stop, settle
from .sink import Sink, all_sinks, sinks

_FINALIZER_SECONDS = 1.0
"""The collector can run a finalizer on top of any code, which may hold a lock that we need."""

_finishing_process = os.getpid() if multiprocessing.current_process().name == "MainProcess" else 0


def adopt(sink: Sink, owner: object = None) -> None:
    """Flushes `sink` on the timer and at exit, and closes it as soon as its `owner` is gone."""
    global _finishing_process
    if owner is not None:
        weakref.finalize(owner, _close_for_collected_owner, sink).atexit = False
    if _finishing_process != os.getpid():
        _finishing_process = os.getpid()
        # A forked worker of `multiprocessing` runs these when it ends, but no `atexit` handler.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    writer_thread.thread.start()


def flush(sink: Sink, last: bool = False, replica: int | None = None) -> None:
    _flush(sink, last, replica)
    sink.raise_error()
    queued.finish()  # as on stock, a flush raises the error of an op that was queued before it


def _flush(sink: Sink, last: bool, replica: int | None = None) -> None:
    # A pool ends its workers with a signal, so there any flush may be the last.
    last = last or multiprocessing.current_process().daemon
    _after_all_records(functools.partial(settle, sink, last), sink, replica)
    sink.flush()


def close(sink: Sink) -> None:
    sink.closed_by = name_of_failure(sys.exc_info()[1])
    _after_all_records(functools.partial(_finish, sink), sink)
    sink.disk.wait()
    sink.raise_error()
    queued.finish()


def name_of_failure(error: BaseException | None) -> str:
    """The class of `error`, or "" if it is one of the ways in which a loop ends well."""
    is_the_end = isinstance(error, (StopIteration, GeneratorExit, tf.errors.OutOfRangeError))
    is_success = isinstance(error, SystemExit) and not error.code
    return "" if error is None or is_the_end or is_success else type(error).__name__


def _after_all_records(job: writer_thread.Job, sink: Sink, replica: int | None = None) -> None:
    if worker.may_wait():
        queued.finish_quietly()
    writer_thread.hand_over(job, [sink], wait=True, replica=replica)


def raise_pending(sink: Sink) -> None:
    """Raises the error or the verdict that is waiting for the program to use `sink` again."""
    sink.raise_error()
    stop_if_diverged(sink.run)


def stop_if_diverged(run: str, is_logged: bool = False) -> None:
    """Raises `Diverged`, with the logs flushed, if `run` has a verdict.

    The log gets a note of that, unless the verdict `is_logged` already.
    """
    if ledger.must_stop(run):
        for sink in sinks():
            with _quietly(sink):
                if sink.run == run and not is_logged:
                    _after_all_records(functools.partial(note_stop, sink, time.time()), sink)
                _flush(sink, last=sink.run == run)
        ledger.stop(run)


def stop(verdict: ledger.Diverged, is_logged: bool) -> None:
    """Raises a verdict that no record has caused, with the logs flushed."""
    ledger.run_named(verdict.run).verdict = verdict
    stop_if_diverged(verdict.run, is_logged)


def _finish(sink: Sink) -> None:
    settle(sink, last=True)
    sink.close()


def _quietly(sink: Sink) -> guard:
    return guard(sink.run, "writer", "carried on", lenient=True)


def _close_for_collected_owner(sink: Sink) -> None:
    def finish() -> None:
        _finish(sink)
        with _quietly(sink):
            sink.raise_error()

    with _quietly(sink):
        writer_thread.queue_foreign_events(sink)
        writer_thread.enqueue(finish)
        writer_thread.thread.wait(_FINALIZER_SECONDS)
        sink.disk.wait(_FINALIZER_SECONDS)


@atexit.register
def _at_exit() -> None:
    """Closes nothing, because an exit handler of the program's own may still log."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for sink in sinks():
        sink.closed_by = name_of_failure(uncaught)
    worker.end_threads()
    writer_thread.catch_up()
    for sink in all_sinks():
        with _quietly(sink):
            _flush(sink, last=True)
            sink.raise_error()
        ledger.count_dropped("writer", sink.forget())


def _in_forked_child() -> None:
    writer_thread.forget()
    keep_runtime()
    for sink in all_sinks():
        sink.withheld = {}
        sink.overview = None
        sink.before_flush = None
        sink.error = None
        sink.forget()  # or it would write its parent's events again
        sink.max_queue = 0  # a child often ends without any exit handler


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
