"""One tag's records, in bounded memory: the newest in order of step, and a tally of the rest."""

from __future__ import annotations

import bisect
from array import array
from dataclasses import dataclass, field

from .._core import blowup
from . import names

LASTING_RECORDS = 3
"""A tag is lasting if at least this many records at the end of its log are not finite."""

LATENESS = 5.0
"""Seconds by which a record may trail a later step. Under XLA, 0.1.0 wrote each trace of a
function on a timer of its own, once a second."""

_FEWEST_KEPT = 256
_MOST_KEPT = 8192


@dataclass
class BadRecord:
    step: int
    time: float
    position: int
    """Its place among all the bad records of the run."""
    kinds: set[str] = field(default_factory=set)
    fraction: float | None = None
    has_value: bool = False
    """Whether it has a non-finite point under its own tag, and not only companions."""


class BadRecords:
    """The bad records of a tag, since the last attempt that left earlier ones behind."""

    def __init__(self, first: BadRecord) -> None:
        self.first = first
        self.onset = first
        self.last = first
        self.confirmed = first.step
        """The step at which the newest streak became lasting, or has got to so far."""
        self.records = 0
        self.streak = 0
        self.longest_recovered = 0
        self.attempts = 1
        self.kinds: set[str] = set()
        self.fraction: float | None = None
        self.abandoned_at: float | None = None
        """When the attempt ended, if the run then restarted from before the onset."""

    def add_bad(self, record: BadRecord) -> None:
        if self.abandoned_at is not None:
            self.abandoned_at = None
            self.attempts += 1
        elif not self.streak:
            self.onset = record
            self.attempts = 1
        self.last = record
        self.records += 1
        self.streak += 1
        if self.streak <= LASTING_RECORDS:
            self.confirmed = record.step
        self.kinds |= record.kinds
        if record.fraction:
            self.fraction = max(self.fraction or 0, record.fraction)

    def add_finite(self) -> None:
        if self.abandoned_at is None:
            self.longest_recovered = max(self.longest_recovered, self.streak)
            self.streak = 0

    def goes_on_with(self, record: BadRecord) -> bool:
        """After a restart, only a failure at the very same step is the same failure."""
        return self.abandoned_at is None or (self.streak > 0 and record.step == self.onset.step)

    def course(self, logged_until: int) -> str:
        if self.abandoned_at is not None:
            return "abandoned"
        # A tag that has come back from streaks this long before is taken to do so again.
        if self.streak <= self.longest_recovered or self.last.step < logged_until:
            return "passing"
        return "lasting" if self.streak >= LASTING_RECORDS else "undecided"


class Gauge:
    """Follows one of watch's own tags for `old_logs`, in the order in which it was written.

    Attributes:
        total: for a count, its sum over the attempts, each of which starts from 0.
        first, last: for a size, the first and the last that were finite.
        blown_up_at: the time at which that size began to blow up, if it is blown up now.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self.first: float | None = None
        self.last = 0.0
        self.blown_up_at: float | None = None
        self._growing_since: float | None = None

    def add(self, value: float, time: float) -> None:
        self.total += value - self.last if value >= self.last else value
        is_growing = value > max(blowup.GROWING * self.last, 2 * (self.first or value))
        self._growing_since = (self._growing_since or time) if is_growing else None
        if not blowup.has_blown_up(value, [] if self.first is None else [self.first]):
            self.blown_up_at = None
        elif self.blown_up_at is None:
            self.blown_up_at = self._growing_since or time
        self.first = value if self.first is None else self.first
        self.last = value


class Track:
    """The records of a tag from one writer and its successors. A record is all of one step.

    A step that goes back is a restart, unless it only fills a gap that was left a moment ago.
    """

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.steps = array("q")
        self.times = array("d")
        self.magnitudes = array("d")
        """Each of the newest records' largest absolute value, or 0 if that is not known."""
        self.forgotten_peak = 0.0
        """The largest of those that have been trimmed away."""
        self.last_value: float | None = None
        self.gauge = Gauge() if names.is_gauge(tag) else None
        self.bad: dict[int, BadRecord] = {}
        self.tally: BadRecords | None = None
        self.records = 0
        self.is_histogram = False
        self.restarted = False
        self.trimmed = False
        self.source = -1
        """The file, or the Session within it, that the current record came from."""
        self.step: int | None = None
        self.time = 0.0
        self.index = 0
        """Where the current record is in `steps`."""
        self._tallied = 0
        self._room = 2 * _FEWEST_KEPT

    def move_to(self, step: int, time: float, source: int) -> None:
        """Makes the record at `step` the current one."""
        steps = self.steps
        index = len(steps)
        if index >= self._room:
            self._trim(time)
            index = len(steps)
        if index and step <= steps[-1]:
            index = bisect.bisect_left(steps, step)
            if step == steps[-1] and (source != self.source or step in self.bad):
                self.step = step
                self.index = index
                return
            fills_gap = steps[index] != step and index >= self._tallied and source == self.source
            if not fills_gap or time - self.times[index] > LATENESS:
                self._restart(index, step)
        steps.insert(index, step)
        self.times.insert(index, time)
        self.magnitudes.insert(index, 0.0)
        self.step = step
        self.time = time
        self.source = source
        self.index = index
        self.records += 1

    def spoil(self, time: float, position: int, source: int, is_value: bool) -> BadRecord:
        """Marks the current record as bad."""
        step = self.steps[self.index]
        known = self.bad.get(step)
        # Bad again in another source is another attempt. But a masked scalar's one NaN point is
        # written when its writer closes, which may be in a new file.
        if known and source != self.source and (known.has_value or not is_value):
            self._restart(self.index, step)
            self.move_to(step, time, source)
        if step not in self.bad:
            self.bad[step] = BadRecord(step, time, position)
            self.source = source
        self.bad[step].has_value |= is_value
        return self.bad[step]

    def settle(self, end: int | None = None) -> None:
        """Enters the records before `end` in the tally, after which none can come between them."""
        end = len(self.steps) if end is None else end
        if self.bad or self.tally:
            for step in self.steps[self._tallied : end]:
                record = self.bad.get(step)
                if record:
                    if not (self.tally and self.tally.goes_on_with(record)):
                        self.tally = BadRecords(record)
                    self.tally.add_bad(record)
                elif self.tally:
                    self.tally.add_finite()
        self._tallied = max(self._tallied, end)

    def _restart(self, index: int, step: int) -> None:
        self.settle()
        self.restarted = True
        self._tallied = index
        tally = self.tally
        # Values that had passed are left behind only if all of them are done over.
        if tally and step <= (tally.onset if tally.streak else tally.first).step:
            tally.abandoned_at = tally.abandoned_at or self.time
        self._drop(slice(index, None))

    def _trim(self, now: float) -> None:
        old = bisect.bisect_left(self.times, now - LATENESS)
        count = len(self.steps) - min(max(len(self.steps) - old, _FEWEST_KEPT), _MOST_KEPT)
        self.settle(count)
        self.forgotten_peak = max([self.forgotten_peak, *self.magnitudes[:count]])
        self._drop(slice(count))
        self._tallied -= count
        self._room = len(self.steps) + _FEWEST_KEPT
        self.trimmed |= count > 0

    def _drop(self, part: slice) -> None:
        if self.bad:
            for step in self.steps[part]:
                self.bad.pop(step, None)
        del self.steps[part], self.times[part], self.magnitudes[part]
