"""Where events go. Each sink has a thread for its disk, so that a stalled one holds up no other."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
import weakref
from typing import Callable, Deque, Iterable, Iterator, NamedTuple, Sequence, Tuple

from .._core import ledger
from .record import Record
from .worker import Worker

BACKLOG_BYTES = 16 << 20
"""Beyond this a slow disk makes the program wait, and one that refuses loses the oldest events."""

Backlog = Deque[Tuple[bytes, ...]]
"""For each record: the program's own event, which may be empty, and ours beside it."""


class Listener:
    """Notes what is put for one call: the program's `own` events, and the `companions` of ours."""

    def __init__(self) -> None:
        self.own: list[bytes] = []
        self.companions: list[bytes] = []


_numbers = itertools.count(1)
_by_number: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()


class Overview(NamedTuple):
    step: int
    time: float
    bad_tags: int
    written: bool = False


class Sink:
    """Takes serialized events from the writer thread, and keeps them until they are stored.

    Attributes:
        run: the log directory, by which the ledger and the messages know it.
        number: stands for it inside a graph.
        max_queue: it stores its backlog when more records than this are waiting.
        period: the seconds between two flushes by the timer.
        resumed: whether the directory already held a log.
        withheld: by tag, the latest masked record of a scalar that may yet have to be written.
        overview: the roll-up's latest point, once the run has had non-finite values.
        error: what `strict` raises when the program next uses this sink.
        before_flush: may add events. It is told whether this flush may be the last.
        closed_by: the class of the error under which the program closed it or ended, if any.
        promised: how many records the program has handed over for it.
        delivered: how many of those the writer thread has dealt with.
        last_call: how many records the latest call of a function may have had for it.
    """

    is_stock = False
    """A writer of TensorFlow's own has a queue of its own, which gets each record at once."""
    has_foreign_events = False
    """Whether `take_foreign_events` may give any."""

    def __init__(self, run: str, max_queue: int, period: float) -> None:
        self.run = run
        self.number = next(_numbers)
        self.max_queue = max_queue
        self.period = period
        self.due = time.monotonic() + period
        self.withheld: dict[str, Record] = {}
        self.overview: Overview | None = None
        self.error: Exception | None = None
        self.before_flush: Callable[[Sink, bool], None] | None = None
        self.closed_by = ""
        self.closed = False
        self.resumed = False
        self._closing = False
        self._refused = False
        self._backlog: Backlog = collections.deque()
        self._backlog_bytes = 0
        self._queued = 0
        self._storing = 0
        self.promised = 0
        self.delivered = 0
        self.last_call = 0
        self._listener: Listener | None = None
        self.disk = Worker(self._work)
        _by_number[self.number] = self

    def put(self, event: bytes, *companions: bytes) -> None:
        """Takes one record: the program's event, which may be empty, and ours beside it."""
        self.put_all([(event, *companions)])

    def put_all(self, records: Sequence[tuple[bytes, ...]], can_wait: bool = False) -> None:
        """Records that `can_wait` do not count toward `max_queue`, and so cause no flush."""
        if self._listener:
            self._listener.own += [events[0] for events in records if events[0]]
            self._listener.companions += [ours for events in records for ours in events[1:]]
        for _ in records if self.closed else ():
            self.put_when_closed()
        with ledger.lock:
            self._backlog += records
            self._backlog_bytes += sum(map(len, itertools.chain.from_iterable(records)))
            if not can_wait:
                self._queued += len([1 for events in records if events[0] or len(events) > 2])
            if self._refused:
                self._drop_oldest()

    @contextlib.contextmanager
    def heard_by(self, listener: Listener | None) -> Iterator[None]:
        """For a job on the writer thread, which is the only one that puts."""
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None

    def put_when_closed(self) -> None:
        """Called before a record is put although the sink is closed."""

    def take_foreign_events(self) -> list[bytes]:
        """What TensorFlow's own ops have written to this sink since the last time."""
        return []

    def stores_at_once(self) -> bool:
        """Whether a summary call returns only once its record has been stored."""
        return not self.max_queue

    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def is_full(self) -> bool:
        return self._queued > self.max_queue or self._backlog_bytes > BACKLOG_BYTES

    def unstored(self) -> int:
        """How many records a process that ended abruptly would lose now."""
        return self.promised - self.delivered + self._queued + self._storing

    def is_behind(self) -> bool:
        return self._backlog_bytes > BACKLOG_BYTES or self.disk.is_behind()

    def flush(self) -> None:
        """Waits until all that was put is on the disk, or has been refused."""
        self.disk.wait()

    def close(self) -> None:
        """Asks for the last flush. What cannot be written then is counted as dropped."""
        self.closed = True
        self._closing = True
        self.disk.wake()

    def raise_error(self) -> None:
        error = self.error
        self.error = None
        if error:
            raise error

    def forget(self) -> int:
        """Empties the backlog, and returns how many of the program's own events it held."""
        with ledger.lock:
            count = count_own(self._backlog)
            self._backlog.clear()
            self._backlog_bytes = 0
            self._queued = 0
        return count

    def _store(self, records: Backlog) -> None:
        """Stores all of `records` and empties it, or stores none. Runs on the disk's thread."""
        raise NotImplementedError

    def _release(self) -> None:
        """Lets go of whatever `_store` has opened."""

    def _work(self) -> None:
        with ledger.lock:
            closing = self._closing
            self._closing = False
            records = self._backlog
            self._backlog = collections.deque()
            size = self._backlog_bytes
            self._storing = self._queued
            self._backlog_bytes = 0
            self._queued = 0
        try:
            self._store(records)
        except Exception as error:  # only `strict` lets one out
            self.error = self.error or error
        with ledger.lock:
            self._storing = 0
            self._refused = bool(records)
            if records:
                self._backlog.extendleft(reversed(records))
                self._backlog_bytes += size
                self._drop_oldest()
        if closing:
            self._release()
            ledger.count_dropped("writer", self.forget())

    def _drop_oldest(self) -> None:
        while self._backlog_bytes > BACKLOG_BYTES:
            oldest = self._backlog.popleft()
            self._backlog_bytes -= sum(map(len, oldest))
            ledger.count_dropped("writer", bool(oldest[0]))


def events_of(records: Backlog) -> Iterator[bytes]:
    return filter(None, itertools.chain.from_iterable(records))


def count_own(records: Iterable[tuple[bytes, ...]]) -> int:
    return sum(1 for events in records if events[0])


def numbered(number: int) -> Sink | None:
    return _by_number.get(number)


def all_sinks() -> list[Sink]:
    return [sink for sink in (ref() for ref in _by_number.valuerefs()) if sink is not None]


def sinks() -> list[Sink]:
    """Those that are open, oldest first."""
    return [sink for sink in all_sinks() if not sink.closed]
