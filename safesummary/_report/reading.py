"""One pass over a run's events, which sorts their values into tracks."""

from __future__ import annotations

import itertools
import math
import struct
import textwrap
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple

from .._core import records, tags
from .._tf import tf, v1
from . import names
from .events import Run
from .progress import Progress
from .track import BadRecord, Track

if TYPE_CHECKING:
    from tensorflow.core.framework.tensor_pb2 import TensorProto

Filter = Callable[[str, int, float], bool]
"""Whether to read a value, given its tag, step and time."""

_MOST_FINDINGS = 100
_COPY_SECONDS = 600
_FLOAT = struct.Struct("<f")
_DOUBLE = struct.Struct("<d")
_FORMATS = {tf.float32.as_datatype_enum: _FLOAT, tf.float64.as_datatype_enum: _DOUBLE}


class LoggedText(NamedTuple):
    update: int
    time: float
    text: str
    source: int
    """As in a `Track`."""


class Log:
    """What a run's files say."""

    def __init__(self, run: Run, progress: Progress, wanted: Filter | None = None) -> None:
        self.by_tag: dict[str, list[Track]] = {}
        """More than one track where writers logged a tag side by side."""
        self.events = 0
        self.began = math.inf
        self.guarded = False
        self.has_hparams = False
        self.records: list[records.Entry] = []
        """Those of `watch`, with only the last counts of each attempt."""
        self.texts: list[LoggedText] = []
        """Those under `watch/finding`."""
        self._counts: dict[str, records.Entry] = {}
        self.stop: LoggedText | None = None
        """The latest note that `stop_after` has ended the run."""
        self.checkpoints: set[str] = set()
        """Where an Estimator noted that it saves, without the step that it appends."""
        self._wanted = wanted
        self._plugins: dict[str, str] = {}  # a v1 writer gives a tag's metadata only once
        self._meanings: dict[str, tuple[str, str | None]] = {}
        self._sources = itertools.count()
        self._positions = itertools.count()
        for file in run.files:
            self._read(run.events(file, progress.advance))
        self.records += self._counts.values()
        self.tracks = [track for tracks in self.by_tag.values() for track in tracks]
        for track in self.tracks:
            track.settle()
        ended = max((track.time for track in self.tracks), default=math.inf)
        self.is_a_copy = all(file.modified > ended + _COPY_SECONDS for file in run.files)
        """If so, the times of the files around it say nothing about when they were written."""

    def goes_on_after(self, stop: LoggedText) -> bool:
        """One more record in the same file may be no more than a program's last words."""

        def goes_on(track: Track) -> bool:
            later = sum(time > stop.time for time in track.times[-2:])
            is_new = track.tag.startswith(names.WATCH) or track.source != stop.source
            return later >= (1 if is_new else 2) and track.steps[-1] not in track.bad

        return any(map(goes_on, self.tracks))

    def _read(self, events: Iterator[v1.Event]) -> None:
        # This loop runs millions of times, so a finite value takes as few calls as it can.
        source = next(self._sources)
        wanted = self._wanted
        meanings = self._meanings
        tracks: dict[str, Track] = {}
        count = 0
        for event in events:
            count += 1
            values = event.summary.value
            step = event.step
            if count == 1:
                self.began = min(self.began, event.wall_time)
            if not values:
                if event.session_log.status == v1.SessionLog.START:
                    source = next(self._sources)
                elif event.session_log.status == v1.SessionLog.CHECKPOINT:
                    self.checkpoints.add(event.session_log.checkpoint_path)
                continue
            for value in values[:]:  # a slice is quicker than the container's own iteration
                name = value.tag
                tag, leaf = meanings.get(name) or self._interpret(name, value)
                if not tag:
                    self._read_aside(name, value, event, source)
                    continue
                if wanted and not wanted(tag, step, event.wall_time):
                    continue
                track = tracks.get(tag)
                if track is None:
                    track = self._track_for(tag, step, event.wall_time)
                    tracks[tag] = track
                    track.step = None
                low, high, is_histogram = self._bounds(name, value)
                finite = low - low == high - high
                if step != track.step:
                    if finite or is_histogram or not _is_owed(track, step):
                        track.move_to(step, event.wall_time, source)
                    else:
                        track.bad[step].has_value = True
                        continue
                if not finite:
                    track.is_histogram = is_histogram
                    self._spoil(track, event, source, True).kinds.update(_kinds(low, high))
                elif leaf is None:
                    track.is_histogram = is_histogram
                    track.magnitudes[track.index] = max(abs(low), abs(high))
                    track.last_value = low
                    if track.gauge:
                        track.gauge.add(low, event.wall_time)
                elif low and leaf == tags.FRACTION:
                    record = self._spoil(track, event, source, False)
                    record.fraction = max(record.fraction or 0, low)
                elif low:
                    self._spoil(track, event, source, False).kinds.add(leaf)
        self.events += count

    def _spoil(self, track: Track, event: v1.Event, source: int, is_value: bool) -> BadRecord:
        return track.spoil(event.wall_time, next(self._positions), source, is_value)

    def _interpret(self, name: str, value: v1.Summary.Value) -> tuple[str, str | None]:
        """The user's tag that a value belongs to, or "" for none, and which companion it is."""
        tag, leaf = tags.parse(name) or (name, None)
        self.guarded |= leaf is not None or name.startswith((names.ROLL_UP, names.FINDING))
        is_watchs = tag in (names.FINDING, records.TAG)
        aside = is_watchs or tag.startswith((names.ROLL_UP, names.HPARAMS))
        if value.WhichOneof("value") in ("image", "audio"):
            tag = tags.owner(tag)
        self._meanings[name] = "" if aside else tag, leaf
        return self._meanings[name]

    def _read_aside(self, name: str, value: v1.Summary.Value, event: v1.Event, source: int) -> None:
        self.has_hparams |= name.startswith(names.HPARAMS)
        if name == tags.STOPPED:
            self.stop = LoggedText(event.step, event.wall_time, "", source)
        if name == records.TAG and value.tensor.string_val:
            self._read_record(value.tensor.string_val[0], event.wall_time)
        if name == names.FINDING:
            text = b"\n".join(value.tensor.string_val).decode("utf-8", "replace")
            text = textwrap.dedent(text).strip()
            if text:
                self.texts.append(LoggedText(event.step, event.wall_time, text, source))
            del self.texts[:-_MOST_FINDINGS]

    def _read_record(self, text: bytes, time: float) -> None:
        try:
            entry = records.decode(text, time)
        except (ValueError, TypeError, KeyError):  # the program has a tag of the same name
            return
        if entry and isinstance(entry.content, records.Counts):
            self._counts[entry.attempt] = entry
        elif entry:
            self.records.append(entry)

    def _track_for(self, tag: str, step: int, time: float) -> Track:
        """The track that a file goes on with. One that was still being written is another's."""
        tracks = self.by_tag.setdefault(tag, [])
        ended = [track for track in tracks if track.time <= time]
        if not ended:
            tracks.append(Track(tag))
            return tracks[-1]
        behind = [track for track in ended if track.steps[-1] < step]
        return max(behind or ended, key=lambda track: (track.steps[-1], -track.time))

    def _bounds(self, name: str, value: v1.Summary.Value) -> tuple[float, float, bool]:
        """A scalar twice, or a histogram's outer edges, which stock lets NaN and Inf into."""
        form = value.WhichOneof("value")
        if form == "tensor":
            plugin = self._plugins.get(name)
            if not plugin:
                plugin = value.metadata.plugin_data.plugin_name
                self._plugins[name] = plugin
            if plugin == "scalars":
                number = _element(value.tensor, 0)
                return number, number, False
            if plugin == "histograms":  # rows of left edge, right edge and count
                tensor = value.tensor
                return _element(tensor, 0), _element(tensor, -2), True
        elif form == "simple_value":
            return value.simple_value, value.simple_value, False
        elif form == "histo" and value.histo.num:
            return value.histo.min, value.histo.max, True
        return 0.0, 0.0, True


def _is_owed(track: Track, step: int) -> bool:
    """Whether a NaN point at `step` only completes a masked record, as a closing writer does."""
    return step in track.bad and not track.bad[step].has_value


def _element(tensor: TensorProto, index: int) -> float:
    form = _FORMATS.get(tensor.dtype)
    if form is None:
        return 0.0
    content = tensor.tensor_content
    try:
        if content:
            return form.unpack_from(content, index * form.size)[0]
        return (tensor.float_val if form is _FLOAT else tensor.double_val)[index]
    except (IndexError, struct.error):  # an empty histogram, or a zero that was left out
        return 0.0


def _kinds(*bounds: float) -> Iterator[str]:
    nan, posinf, neginf = tags.KINDS
    return (posinf if b > 0 else neginf if b < 0 else nan for b in bounds if not math.isfinite(b))
