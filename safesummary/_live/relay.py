"""Catches what TensorFlow's own ops write to one of our writers, such as a graph or a trace."""

from __future__ import annotations

import uuid
import weakref

from .._core import ledger
from .._tf import eagerly, records, summaries, tf
from .._tf.types import Tensor

SPOOL_BYTES = 1 << 20


class Relay:
    """A stock writer on a file in memory, where writing cannot fail."""

    def __init__(self) -> None:
        self._directory = f"ram://safesummary-{uuid.uuid4().hex}"
        self.writer = summaries.UnflushedWriter(self._directory)
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.may_hold_events = False
        self._find_file()

    def handle_copy(self) -> Tensor:
        """A copy of the handle. While one is alive, a running graph may be about to write."""
        with ledger.lock, tf.device("cpu:0"):
            if self._read > SPOOL_BYTES and not self.may_hold_events:
                self.dispose()
                self.writer.restart()
                self._find_file()
            handle = summaries.gen_array_ops.identity(self.writer.handle)
            self._copies[id(handle)] = handle
            self.may_hold_events = True
        return handle

    def take(self) -> list[bytes]:
        """The events written since the last time."""
        if not self.may_hold_events:
            return []
        with ledger.lock, eagerly():
            self.may_hold_events = bool(self._copies)
            self.writer.flush()
            with tf.io.gfile.GFile(self._path, "rb") as spooled:
                spooled.seek(self._read)
                data = spooled.read()
            found = list(records.split(data))
            self._read += sum(length for _, length in found)
        return [event for event, _ in found]

    def dispose(self) -> None:
        tf.io.gfile.remove(self._path)

    def _find_file(self) -> None:
        (self._path,) = tf.io.gfile.glob(self._directory + "/events*")
        self._read = tf.io.gfile.stat(self._path).length
