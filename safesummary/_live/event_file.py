"""An event file that outlives disk faults by starting over in a new file."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import socket
import struct
import threading
import time
from typing import Any, Iterator

from .._core import ledger, options
from .._core.guard import Fault, explain, report
from .._tf import tf, v1
from . import flusher

BACKLOG_BYTES = 16 << 20
"""While the disk refuses writes, the oldest events are dropped beyond this."""

DISK_ERRORS = (tf.errors.OpError, OSError)

_HEADER, _FOOTER = 12, 4  # a record is: length, checksum of the length, data, checksum
_serial = itertools.count(1)


def is_local(path: str) -> bool:
    return "://" not in path


def flush_period(logdir: str, max_queue: int, seconds: float) -> float:
    """Flushing a remote file uploads it, so there only the program's own setting counts."""
    return min(seconds, max(max_queue, 1) * 0.1) if is_local(logdir) else seconds


def split_records(data: bytes) -> Iterator[bytes]:
    """The whole records at the start of `data`."""
    start = 0
    while start + _HEADER <= len(data):
        end = start + _HEADER + struct.unpack_from("<Q", data, start)[0]
        if end + _FOOTER > len(data):
            return
        yield data[start + _HEADER : end]
        start = end + _FOOTER


def mend(path: str, intact: int) -> int:
    """Cuts a torn record off a local file; returns how many whole ones follow byte `intact`."""
    records: list[bytes] = []
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        file.seek(intact)
        records += split_records(file.read())
        file.truncate(intact + sum(_HEADER + len(record) + _FOOTER for record in records))
    return len(records)


def disk_fault(error: Exception, dropped: int = 0) -> Fault:
    if options.current().strict:
        raise error
    instead = "training goes on, and logging resumes in a new file when the fault clears"
    return Fault("writer", f"cannot write events ({explain(error)})", instead, OSError, dropped)


class EventFile(flusher.Flushed):
    """Takes serialized events. The file is created by the first flush that has any."""

    def __init__(self, logdir: str, suffix: str, period: float, where: str) -> None:
        self.logdir, self._suffix, self._where = logdir, suffix, where
        self._lock = threading.RLock()
        self._backlog: collections.deque[bytes] = collections.deque()
        self._backlog_bytes = 0
        self._file: Any = None
        self._path, self._intact = "", 0
        self._failing = False
        super().__init__(period)

    def append(self, event: bytes) -> None:
        with self._lock:
            self._backlog.append(event)
            self._backlog_bytes += len(event)
            if self._backlog_bytes > BACKLOG_BYTES and not self._failing:
                self.flush()
            while self._backlog_bytes > BACKLOG_BYTES:
                self._forget(1)
                ledger.count_dropped("writer")

    def flush(self, create: bool = False) -> None:
        with self._lock:
            if not self._backlog and not create:
                return
            try:
                if (
                    self._file is not None
                    and is_local(self._path)
                    and not os.path.exists(self._path)
                ):
                    self._close_file()
                    error = FileNotFoundError("the event file was deleted")
                    report(self.logdir, disk_fault(error), self._where)
                if self._file is None:
                    self._open()
                for event in self._backlog:
                    self._file.write(event)
                self._file.flush()
                self._intact = os.path.getsize(self._path) if is_local(self._path) else 0
            except DISK_ERRORS as error:
                self._abandon_file()
                self._failing = True
                report(self.logdir, disk_fault(error), self._where)
            else:
                self._failing = False
                self._forget(len(self._backlog))

    def finish(self) -> None:
        with self._lock:
            self.flush()
            self._close_file()
            ledger.count_dropped("writer", len(self._backlog))
            self._forget(len(self._backlog))

    def _open(self) -> None:
        # TensorBoard reads files in the order of their names, and "p" sorts after the digit
        # that a native writer of this process has in the same place.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._path = os.path.join(self.logdir, f"{name}.p{next(_serial):06d}{self._suffix}")
        self._intact = 0
        tf.io.gfile.makedirs(self.logdir)
        self._file = tf.io.TFRecordWriter(self._path)
        version = v1.Event(wall_time=time.time(), file_version="brain.Event:2")
        self._file.write(version.SerializeToString())

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(*DISK_ERRORS):
                file.close()

    def _abandon_file(self) -> None:
        """Keeps what reached the file before the fault, and the rest for the next file."""
        if self._file is None:
            return
        self._close_file()
        is_new = self._intact == 0
        landed = max(mend(self._path, self._intact) - is_new, 0)
        self._forget(min(landed, len(self._backlog)))
        if is_new and not landed:
            with contextlib.suppress(OSError):
                os.remove(self._path)

    def _forget(self, count: int) -> None:
        for _ in range(count):
            self._backlog_bytes -= len(self._backlog.popleft())
