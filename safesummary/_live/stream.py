"""The native writer behind a TF2 `Writer`, kept in a state in which writing to it cannot fail.

A native writer fails only when it flushes, so this one never flushes by itself. If our flush
fails, writes are diverted for good to a native writer on a file in memory, from which they
are relayed to an `EventFile`.
"""

from __future__ import annotations

import os
import re
import threading
import uuid
import weakref
from typing import Any

from .. import _tf
from .._core.guard import Fault, report
from .._tf import summaries, tf
from . import event_file, flusher
from .event_file import DISK_ERRORS, EventFile, disk_fault, is_local

_SPOOL_BYTES = 1 << 20

_creating = threading.Lock()


class Stream(flusher.Flushed):
    def __init__(self, logdir: str, suffix: str, max_queue: int, seconds: float) -> None:
        self.logdir, self._suffix, self._max_queue = logdir, suffix, max_queue
        self._where = _tf.user_line()
        self._lock = threading.RLock()
        self._direct: _Direct | None = None
        self._spool: _Spool | None = None
        self._writes = 0
        self.closed = False
        self.traced = False
        """Whether a graph may still hold the direct handle, which must then stay valid."""
        super().__init__(event_file.flush_period(logdir, max_queue, seconds))
        try:
            self._direct = _Direct(logdir, suffix)
        except DISK_ERRORS as error:
            self._divert(disk_fault(error))

    def handle(self) -> Any:
        """The resource to write to, for one eager write or one call of a `tf.function`."""
        if self.closed:
            detail = "the writer was closed or garbage-collected, but is still written to"
            report(self.logdir, Fault("closed", detail, "kept logging", RuntimeError))
            with self._lock, _tf.eagerly():
                if self._direct is None and self._spool is None:
                    self._divert(None)
        if self._spool is None and self._direct is not None:
            return self._direct.handle
        with self._lock, _tf.eagerly():
            assert self._spool is not None
            return self._spool.lease()

    def handle_for_call(self) -> Any:
        if not is_local(self.logdir):  # a local file is flushed often enough by the timer
            self.count_write()
        return self.handle()

    def count_write(self) -> None:
        self._writes += 1
        if self._writes > self._max_queue:
            self.flush()

    def flush(self) -> None:
        with self._lock, _tf.eagerly():
            self._writes = 0
            fault = self._direct.flush() if self._direct else None
            if fault:
                self._divert(fault)
            if self._spool:
                self._spool.relay()

    def finish(self) -> None:
        with self._lock:
            self.flush()
            if self._spool:
                self._spool.file.finish()

    def close(self) -> None:
        with self._lock:
            self.finish()
            self.closed = True
            if not self.traced:
                self._direct = None

    def _divert(self, fault: Fault | None) -> None:
        if self._spool is None:
            self._spool = _Spool(EventFile(self.logdir, self._suffix, self.period, self._where))
            flusher.when_collected(self, self._spool.dispose)
        if fault:
            report(self.logdir, fault, self._where)


def _create(logdir: str, suffix: str) -> tuple[Any, str]:
    """A native writer, and the path of its file if that can be found."""

    def listing() -> set[str]:
        names = os.listdir(logdir) if is_local(logdir) and os.path.isdir(logdir) else []
        return {os.path.join(logdir, name) for name in names if f".{os.getpid()}." in name}

    with _creating:
        before = listing()
        try:
            return summaries.unflushed_writer(logdir, suffix), min(listing() - before, default="")
        except DISK_ERRORS:
            for path in listing() - before:
                os.remove(path)
            raise


class _Direct:
    """Writes straight to the log directory, as stock does."""

    def __init__(self, logdir: str, suffix: str) -> None:
        self._writer, self._path = _create(logdir, suffix)
        self.handle = summaries.handle(self._writer)
        self._intact = os.path.getsize(self._path) if self._path else 0
        self._broken = False

    def flush(self) -> Fault | None:
        try:
            self._writer.flush()
            if self._path and not self._broken:  # also notices a deleted file, which stock does not
                self._intact = os.path.getsize(self._path)
            return None
        except DISK_ERRORS as error:
            # The only place where the native writer tells how many events it held.
            unflushed = re.search(r"Failed to flush (\d+) events", str(error))
            landed = event_file.mend(self._path, self._intact) if self._path else 0
            dropped = int(unflushed.group(1)) - landed if unflushed else 1
            fault = disk_fault(error, 0 if self._broken else max(dropped, 0))
            self._broken = True
            return fault


class _Spool:
    """A native writer on a file in memory."""

    def __init__(self, file: EventFile) -> None:
        self.file = file
        self._directory = f"ram://safesummary-{uuid.uuid4().hex}"
        self._writer = summaries.unflushed_writer(self._directory, "")
        self._leases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._find_file()

    def lease(self) -> Any:
        """A copy of the handle. While one is alive, a running graph may be about to write."""
        if self._read > _SPOOL_BYTES and not self._leases:
            self.relay()
            tf.io.gfile.remove(self._path)
            summaries.restart(self._writer, self._directory)
            self._find_file()
        with tf.device("cpu:0"):
            handle = summaries.gen_array_ops.identity(summaries.handle(self._writer))
        self._leases[id(handle)] = handle
        return handle

    def relay(self) -> None:
        self._writer.flush()
        with tf.io.gfile.GFile(self._path, "rb") as spooled:
            spooled.seek(self._read)
            data = spooled.read()
        self._read += len(data)
        for event in event_file.split_records(data):
            self.file.append(event)
        self.file.flush()

    def _find_file(self) -> None:
        (self._path,) = tf.io.gfile.glob(self._directory + "/events*")
        self._read = tf.io.gfile.stat(self._path).length

    def dispose(self) -> None:
        self.relay()
        self.file.finish()
        tf.io.gfile.remove(self._path)
