"""Turns the sentences of 0.2.0 to 0.4.0, which wrote no records, into records."""

from __future__ import annotations

import math
import re
from typing import Iterator

from .._core import blowup, findings, records
from .._core.findings import Finding
from .._core.records import Counts, End, Entry, Start, Told
from . import names
from .reading import Log, LoggedText
from .track import Track

_WHERE = {
    "the validation loss": "validation",
    "the loss of evaluate": "evaluate",
    "predict gives NaN": "predict",
}
_OUTCOMES = {
    "NaN or Inf is still in ": findings.PARTLY_UNDONE,
    ", and training stops.": findings.STOPPED,
    ", and training goes on.": findings.UNDONE,
    "\n  The update was skipped": findings.UNDONE,
}


def entries(log: Log) -> Iterator[Entry]:
    """All is one attempt, up to each stop that the run went on after. None tells of a kill."""
    tracks = [track for track in log.tracks if track.tag.startswith(names.WATCH)]
    first_record = min((entry.time for entry in log.records), default=math.inf)
    abandoned = max((track.tally.abandoned_at or 0 for track in tracks if track.tally), default=0)
    texts = sorted(
        (t for t in log.texts if abandoned < t.time < first_record), key=lambda t: t.time
    )
    attempt = "old"
    for text in texts:
        if not text.text.startswith("stopping: "):
            yield Entry(attempt, text.time, _told(text))
            continue
        yield Entry(attempt, text.time, End(records.STOPPED, text.text))
        if log.goes_on_after(text):
            attempt = f"old {text.time}"
            yield Entry(attempt, text.time, Start(continues=True))
            yield Entry(attempt, text.time, End())
    if tracks and not log.records:
        yield Entry(attempt, max(track.time for track in tracks), _counts(tracks, texts))


def _told(logged: LoggedText) -> Told:
    text = logged.text
    finding = Finding(
        update=logged.update,
        culprit=re.sub(r"\d", "", text),  # the same cause has the same words
        text=text,
        where=next((_WHERE[key] for key in _WHERE if text.startswith(key)), findings.TRAINING),
        outcome=next((_OUTCOMES[key] for key in _OUTCOMES if key in text), findings.APPLIED),
    )
    return Told(finding, is_elsewhere="see the findings of the other workers" in text)


def _counts(tracks: list[Track], texts: list[LoggedText]) -> Counts:
    counters = [track for track in tracks if track.tag.endswith(names.SKIPS)]
    norms = [t.gauge for t in tracks if t.gauge and t.tag.endswith(names.WEIGHT_NORM)]
    onsets = [gauge.blown_up_at for gauge in norms if gauge.blown_up_at is not None]
    # The log lacks the size from before the first update, but a finding may have known it.
    is_told = any("The weights had blown up" in logged.text for logged in texts)
    if is_told and any((gauge.first or 0) >= blowup.FACTOR for gauge in norms):
        onsets += [track.times[0] for track in tracks]
    return Counts(
        updates=sum(counter.steps[-1] for counter in counters),
        skipped=int(sum(counter.gauge.total for counter in counters if counter.gauge)),
        in_a_row=max(map(_last_row, counters), default=0),
        blown_up_at=min(onsets, default=None),
    )


def _last_row(counter: Track) -> int:
    counts = [0.0, *counter.magnitudes]
    rises = [later > earlier for earlier, later in zip(counts, counts[1:])]
    return [*reversed(rises), False].index(False)
