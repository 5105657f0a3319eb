"""Catches what TensorFlow's own ops write to one of our writers, such as a graph or a trace."""

from __future__ import annotations

import collections
import contextlib
import sys
import uuid
import weakref
from typing import Iterator, Sequence

from .._core import ledger
from .._tf import eagerly, executors, records, summaries, tf, v1
from .._tf.types import Tensor
from . import queued, writer_thread
from .sink import Sink

SPOOL_BYTES = 1 << 20


class Relay:
    """A stock writer on a file in memory, where writing cannot fail.

    Attributes:
        ignored: the tags whose events are dropped, because the sink gets those from us.
    """

    def __init__(self) -> None:
        self.ignored: collections.Counter[str] = collections.Counter()
        self.may_hold_events = False
        self._directory = f"ram://safesummary-{uuid.uuid4().hex}"
        with executors.synchronously():
            self._writer = summaries.UnflushedWriter(self._directory)
        self._idle_references = self._references()
        self._find_file()

    def handle(self) -> Tensor:
        """Always the same tensor, since a tracker knows a writer by that. Do not keep it."""
        with ledger.lock:
            if self._read > SPOOL_BYTES and not self.may_hold_events:
                self.dispose()
                with executors.synchronously():
                    self._writer.restart()
                self._find_file()
            self.may_hold_events = True
            return queued.hold(self._writer.handle)

    def take(self) -> list[bytes]:
        """The events written since the last time."""
        if not self.may_hold_events:
            return []
        with ledger.lock, eagerly(), executors.synchronously():
            # While anything else refers to the handle, an op may be about to write.
            self.may_hold_events = self._references() > self._idle_references
            self._writer.flush()
            with tf.io.gfile.GFile(self._path, "rb") as spooled:
                spooled.seek(self._read)
                data = spooled.read()
            found = list(records.split(data))
            self._read += sum(length for _, length in found)
            return [event for event, _ in found if not self._is_ignored(event)]

    def dispose(self) -> None:
        tf.io.gfile.remove(self._path)

    def _references(self) -> int:
        return sys.getrefcount(self._writer.handle)

    def _is_ignored(self, event: bytes) -> bool:
        values = v1.Event.FromString(event).summary.value if self.ignored else []
        return bool(values) and values[0].tag in self.ignored

    def _find_file(self) -> None:
        (self._path,) = tf.io.gfile.glob(self._directory + "/events*")
        self._read = tf.io.gfile.stat(self._path).length


class RelayingSink(Sink):
    """A sink that TensorFlow's own ops can write to, by way of a `Relay`."""

    _relay: Relay | None = None

    @property
    def relay(self) -> Relay:
        with ledger.lock:
            if self._relay is None:
                with tf.init_scope():
                    self._relay = Relay()
                weakref.finalize(self, self._relay.dispose).atexit = False
            return self._relay

    @property
    def has_foreign_events(self) -> bool:  # type: ignore[override]
        return self._relay is not None and self._relay.may_hold_events

    def take_foreign_events(self) -> list[bytes]:
        return self._relay.take() if self._relay else []

    @contextlib.contextmanager
    def ignoring(self, tags: Sequence[str]) -> Iterator[None]:
        """Drops what TensorFlow's own ops write under these tags in its block."""
        relay = self.relay
        writer_thread.queue_foreign_events(self)
        with ledger.lock:
            relay.ignored.update(tags)
        try:
            yield
        finally:
            queued.finish_quietly()
            with ledger.lock:
                writer_thread.queue_foreign_events(self)
                relay.ignored -= collections.Counter(tags)
