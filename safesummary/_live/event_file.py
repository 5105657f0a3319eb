"""An event file that outlives disk faults by starting over in a new file."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any

from .. import _tf
from .._core import ledger, options, paths, tags
from .._core.guard import Fault, explain, report
from .._tf import records, tf, v1
from .sink import Backlog, Sink, all_sinks, count_own, events_of

_DISK_ERRORS = (tf.errors.OpError, OSError)
_RESUMES = "training goes on, and logging resumes in a new file when the fault clears"


class EventFile(Sink):
    """A sink that writes a file of its own.

    Only whole flushes reach the file, so a fault costs nothing that the backlog can hold.
    """

    def __init__(self, logdir: str, suffix: str, max_queue: int, seconds: float) -> None:
        self.is_local = paths.is_local(logdir)
        self._suffix = suffix
        self._user_line = _tf.user_line()
        self._strict = options.current().strict
        self._written = 0
        self._files = 0
        self._file: Any = None
        self._path = ""
        self._directory = os.path.abspath(logdir) if self.is_local else logdir
        self._intact: os.stat_result | None = None
        self._wants_file = False
        self._resting = False
        self._last_write = 0.0
        # Flushing a remote file uploads it, so there only the program's own setting counts.
        period = min(seconds, max(max_queue, 1) * 0.1) if self.is_local else seconds
        super().__init__(self._directory, max_queue, period)
        with contextlib.suppress(*_DISK_ERRORS):  # a fault here is the first flush's to report
            self.resumed = any("tfevents" in name for name in tf.io.gfile.listdir(self.run))
        _rest_an_idle_file()
        self.open()

    def open(self) -> None:
        """Makes the file now, as stock does, although there is nothing to write yet."""
        self.closed = False
        self._wants_file = True
        self.flush()
        self.raise_error()

    def _store(self, records: Backlog) -> None:
        wants_file = self._wants_file
        self._wants_file = False
        resting = self._resting
        self._resting = False
        lost = None
        error = None
        if records or wants_file:
            lost = self._lost_file()
            error = self._write(records) or lost
        if resting:
            self._release()
        if error and self._strict:
            raise error
        if error:
            cause = error if error is lost else explain(error)
            fault = Fault("writer", f"cannot write events ({cause})", _RESUMES, None)
            report(self.run, fault, self._user_line)

    def _write(self, records: Backlog) -> Exception | None:
        try:
            if self._file is None:
                self._open()
            write = self._file.write
            for event in events_of(records):
                write(event)
            self._file.flush()
            self._intact = os.stat(self._path) if self.is_local else None
        except Exception as error:
            self._abandon_file()
            return error
        self._written += count_own(records)
        self._last_write = time.monotonic()
        records.clear()
        return None

    def _open(self) -> None:
        # TensorBoard reads files in the order of their names, and "p" sorts after the digit
        # that a stock writer of this process has in the same place.
        self._files += 1
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        name += f".p{self.number:06d}.{self._files:04d}{self._suffix}"
        self._path = os.path.join(self._directory, name)
        self._written = 0
        tf.io.gfile.makedirs(self._directory)
        self._file = tf.io.TFRecordWriter(self._path)
        version = v1.Event(wall_time=time.time(), file_version="brain.Event:2")
        self._file.write(version.SerializeToString())

    def _lost_file(self) -> Exception | None:
        """Follows a file that was moved, and leaves one that was deleted or replaced."""
        if self._intact is None or _is_at(self._path, self._intact):
            return None
        moved = _open_file_path(self._intact)
        if moved:
            self._path = moved
            self._directory = os.path.dirname(moved) if "tfevents" in moved else self._directory
            return None
        ledger.count_dropped("writer", max(self._written - _count_in_file(self._path), 0))
        self._release()
        return FileNotFoundError("the event file was deleted or replaced")

    def _release(self) -> None:
        file = self._file
        self._file = None
        self._intact = None
        if file is not None:
            with contextlib.suppress(*_DISK_ERRORS):
                file.close()

    def _abandon_file(self) -> None:
        """Cuts the failed flush off the file: a torn record would hide all that follows."""
        opened = self._file is not None
        intact = self._intact
        self._release()
        if opened and self.is_local:
            with contextlib.suppress(OSError):
                os.truncate(self._path, intact.st_size) if intact else os.remove(self._path)


def _rest_an_idle_file() -> None:
    """Closes the file that was written longest ago, once ours take a quarter of all descriptors.

    A sweep of Estimators never closes a writer. One that is used again starts a new file.
    """
    files = [sink for sink in all_sinks() if isinstance(sink, EventFile) and sink._file]
    if hasattr(os, "sysconf") and 0 < os.sysconf("SC_OPEN_MAX") < 4 * len(files):
        oldest = min(files, key=lambda file: (file._resting, file._last_write))
        oldest._resting = True
        oldest.disk.wake()


def _count_in_file(path: str) -> int:
    summaries = (v1.Event.FromString(data).summary for data in records.read_whole(path))
    return sum(
        1 for summary in summaries if summary.value and tags.PREFIX not in summary.value[0].tag
    )


def _is_at(path: str, file: os.stat_result) -> bool:
    try:
        found = os.stat(path)
    except OSError:
        return False
    return os.path.samestat(found, file) and found.st_nlink > 0


def _open_file_path(file: os.stat_result) -> str | None:
    """Where a file that this process holds open now is, if it still has a name of its own."""
    for descriptor in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        path = os.path.realpath(f"/dev/fd/{descriptor}")
        if _is_at(path, file) and not os.path.basename(path).startswith(".nfs"):
            return path
    return None
