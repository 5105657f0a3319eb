"""An event file that outlives disk faults by starting over in a new file."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import socket
import threading
import time
from typing import Any, Iterable, Tuple

from .. import _tf
from .._core import ledger, options, tags
from .._core.guard import Fault, explain, report
from .._tf import records, tf, v1
from .sink import Sink

BACKLOG_BYTES = 16 << 20
"""While the disk refuses writes, the oldest events are dropped beyond this."""

_DISK_ERRORS = (tf.errors.OpError, OSError)
_RESUMES = "training goes on, and logging resumes in a new file when the fault clears"

_Events = Tuple[bytes, ...]
_flushing: dict[EventFile, int] = {}
"""With the thread that does it. A disk may be slow, so it is written to outside the lock."""
_forking: set[int] = set()
_changed = threading.Condition(ledger.lock)


class EventFile(Sink):
    """Only whole flushes reach the file, so a fault costs nothing that the backlog can hold."""

    def __init__(self, logdir: str, suffix: str, max_queue: int, seconds: float) -> None:
        self._local = "://" not in logdir
        # Flushing a remote file uploads it, so there only the program's own setting counts.
        period = min(seconds, max(max_queue, 1) * 0.1) if self._local else seconds
        super().__init__(os.path.abspath(logdir) if self._local else logdir, period)
        self._suffix, self._max_queue, self._where = suffix, max_queue, _tf.user_line()
        self._strict = options.current().strict
        self._backlog: collections.deque[_Events] = collections.deque()
        self._backlog_bytes = self._queued = self._written = self._files = 0
        self._file: Any = None
        self._path, self._directory = "", self.run
        self._intact: os.stat_result | None = None
        self._failing = False
        with contextlib.suppress(*_DISK_ERRORS):  # a fault here is the first flush's to report
            self.resumed = any("tfevents" in name for name in tf.io.gfile.listdir(self.run))
        self.flush(create=True)

    def put(self, event: bytes, *companions: bytes) -> None:
        with ledger.lock:
            self._backlog.append((event, *companions))
            self._backlog_bytes += len(event) + sum(map(len, companions))
            self._queued += 1 if event or len(companions) > 1 else 0
            if self._backlog_bytes > BACKLOG_BYTES and not self._failing:
                self.flush()
            while self._backlog_bytes > BACKLOG_BYTES:
                oldest = self._backlog.popleft()
                self._backlog_bytes -= sum(map(len, oldest))
                ledger.count_dropped("writer", bool(oldest[0]))

    def flush_if_full(self) -> None:
        if self._queued > self._max_queue and self not in _flushing:
            self.flush()

    def flush(self, create: bool = False) -> None:
        with ledger.lock:
            if not _await_turn(self) or not (self._backlog or create):
                return
            _flushing[self] = threading.get_ident()
            taken, self._backlog = self._backlog, collections.deque()
            size, self._backlog_bytes, self._queued = self._backlog_bytes, 0, 0
        try:
            lost = self._lost_file()
            error = self._write(taken) or lost
        finally:
            with ledger.lock:
                self._backlog.extendleft(reversed(taken))
                self._backlog_bytes += size if taken else 0
                del _flushing[self]
                _changed.notify_all()
        if error and self._strict:
            raise error
        if error:
            cause = error if error is lost else explain(error)
            fault = Fault("writer", f"cannot write events ({cause})", _RESUMES, None)
            report(self.run, fault, self._where)

    def close(self) -> None:
        self.closed = True
        try:
            self.flush()
        finally:
            with ledger.lock:
                if _await_turn(self):
                    self._close_file()
                    ledger.count_dropped("writer", self.forget())

    def _write(self, records: collections.deque[_Events]) -> Exception | None:
        """Writes all of `records` and empties it, or writes none."""
        whole = False
        try:
            if self._file is None:
                self._open()
            write = self._file.write
            for event in filter(None, itertools.chain.from_iterable(records)):
                write(event)
            self._file.flush()
            self._intact = os.stat(self._path) if self._local else None
            whole = True
        except _DISK_ERRORS as error:
            return error
        finally:
            self._failing = not whole
            if self._failing:
                self._abandon_file()
        self._written += _count_programs(records)
        records.clear()
        return None

    def _open(self) -> None:
        # TensorBoard reads files in the order of their names, and "p" sorts after the digit
        # that a stock writer of this process has in the same place.
        self._files += 1
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        name += f".p{self.number:06d}.{self._files:04d}{self._suffix}"
        self._path, self._written = os.path.join(self._directory, name), 0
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
        ledger.count_dropped("writer", max(self._written - _count_own(self._path), 0))
        self._close_file()
        return FileNotFoundError("the event file was deleted or replaced")

    def _close_file(self) -> None:
        file, self._file, self._intact = self._file, None, None
        if file is not None:
            with contextlib.suppress(*_DISK_ERRORS):
                file.close()

    def _abandon_file(self) -> None:
        """Cuts the failed flush off the file: a torn record would hide all that follows."""
        opened, intact = self._file is not None, self._intact
        self._close_file()
        if opened and self._local:
            with contextlib.suppress(OSError):
                os.truncate(self._path, intact.st_size) if intact else os.remove(self._path)

    def forget(self) -> int:
        """Empties the backlog, and returns how many of the program's own events it held."""
        count = _count_programs(self._backlog)
        self._backlog.clear()
        self._backlog_bytes = 0
        return count


def _await_turn(file: EventFile) -> bool:
    """Waits, with the lock held, until no other thread is flushing `file` or about to fork.

    False if this thread is flushing it: a signal handler or a finalizer has interrupted that.
    """
    own = threading.get_ident()
    urgent = own in _forking or own in _flushing.values()  # a fork is waiting for this thread
    _changed.wait_for(lambda: _flushing.get(file, own) == own and (urgent or not _forking))
    return file not in _flushing


def _count_programs(records: Iterable[_Events]) -> int:
    return sum(1 for events in records if events[0])


def _count_own(path: str) -> int:
    summaries = (v1.Event.FromString(data).summary for data in records.read_whole(path))
    return sum(1 for each in summaries if each.value and tags.PREFIX not in each.value[0].tag)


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


def _before_fork() -> None:
    """A child made in the middle of a write would write its half again."""
    own = threading.get_ident()
    ledger.lock.acquire()
    _forking.add(own)
    try:
        _changed.wait_for(lambda: set(_flushing.values()) <= {own})
    finally:
        _forking.remove(own)
        _changed.notify_all()


def _in_forked_child() -> None:
    _forking.clear()
    ledger.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=ledger.lock.release, after_in_child=_in_forked_child
    )
