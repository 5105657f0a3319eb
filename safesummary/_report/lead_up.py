"""What a run logged just before a bad record, and beside it."""

from __future__ import annotations

import bisect
from typing import Collection

from . import growth, names
from .events import Run
from .progress import Progress
from .reading import Log
from .results import Growth
from .track import BadRecord, Track


class LeadUp:
    """Steps are compared only on the bad record's own clock. Time orders the other clocks."""

    def __init__(self, clock: names.Clock, tag: str, onset: BadRecord, until: float | None) -> None:
        """`until` is the end of the attempt, if a later one took its place."""
        self._clock = clock
        self._tag = tag
        self._onset = onset
        self._until = until
        self._own: dict[str, bool] = {}
        self._tracks: list[Track] = []

    def find(self, log: Log, run: Run, progress: Progress) -> LeadUp:
        """Reads the run again, up to the bad record, unless `log` still holds enough."""
        self._own = {tag: self._counter(tag) == self._counter(self._tag) for tag in log.by_tag}
        forgotten = (t.trimmed and self._end(t) < growth.WINDOW for t in log.tracks)
        if self._until is not None or any(forgotten):
            progress.total += run.size
            log = Log(run, progress, self._is_wanted)
        self._tracks = log.tracks
        return self

    def last_clean(self, ignored: Collection[str] = ()) -> tuple[int, float] | None:
        """The last step before it at which every record was finite, and the time of that."""
        tracks = [t for t in self._tracks if self._own[t.tag] and t.tag not in ignored]
        spoiled = {step for track in tracks for step in track.bad}
        known_from = max((t.steps[0] for t in tracks if t.trimmed and t.tally), default=None)
        records = (
            record
            for track in tracks
            for record in zip(track.steps[: self._end(track)], track.times)
            if record[0] not in spoiled and (known_from is None or record[0] >= known_from)
        )
        return max(records, default=None)

    def finite_beside(self) -> tuple[list[str], str | None]:
        """The tags that were finite at its step, and the last of them to be logged before it."""
        step = self._onset.step
        bad = {track.tag for track in self._tracks if step in track.bad}
        # Values of one event share a time, and keep the order in which they first came.
        logged = sorted(
            (track.times[self._end(track)], order, track.tag)
            for order, track in enumerate(self._tracks)
            if self._own[track.tag] and step in track.steps
        )
        tags = list(dict.fromkeys(tag for _, _, tag in logged))
        earlier = tags[: tags.index(self._tag)] if self._tag in tags else []
        follows = next((tag for tag in reversed(earlier) if tag not in bad), None)
        return [tag for tag in tags if tag not in bad], follows

    def growth(self) -> tuple[list[Growth], list[Growth]]:
        """That of the histograms, and that of the scalars."""
        histograms: list[Growth] = []
        scalars: list[Growth] = []
        for track in self._tracks:
            found = growth.before(track, self._end(track), self._clock(track.tag))
            if found:
                (histograms if track.is_histogram else scalars).append(found)
        return histograms, scalars

    def leap_of_the_rate(self) -> Growth | None:
        """The rate that is logged beside the bad record may be the one that caused it."""
        for track in self._tracks:
            end = self._end(track) + (self._own[track.tag] and self._onset.step in track.steps)
            leap = growth.leap_of_the_rate(track, end, self._clock(track.tag))
            if leap:
                return leap
        return None

    def _counter(self, tag: str) -> tuple[str, bool]:
        """`watch` counts updates from 1, whatever the program's own steps count."""
        return self._clock(tag), tag.startswith(names.WATCH)

    def _end(self, track: Track) -> int:
        """How many of a track's records came before it."""
        if self._own[track.tag]:
            return bisect.bisect_left(track.steps, self._onset.step)
        return bisect.bisect_left(track.times, self._onset.time)

    def _is_wanted(self, tag: str, step: int, time: float) -> bool:
        if tag not in self._own or (self._until is not None and time > self._until):
            return False
        return step <= self._onset.step if self._own[tag] else time < self._onset.time
