"""What a log shows of `--watch`, and of a stop: the findings, the skips, and how the run ended."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._core import blowup, findings
from . import names
from .reading import Log, LoggedFinding
from .track import LASTING_RECORDS, Track

_MOST_SHOWN = 10

# How a run can end, besides with values that stay non-finite. These are the JSON's words.
BY_BAD_UPDATE = "stopped by --bad-update"
BY_STOP_AFTER = "stopped by --stop-after"
BLOWN_UP = "blown up"
SKIPPING = "skipping"
SPOILED = "spoiled"
RESTARTED = "restarted"


class Watched(NamedTuple):
    """What is known of one run.

    Attributes:
        ending: one of the words above, or None if none holds.
        carried_on: whether bad updates were skipped, and the run ended well.
        first_bad_update: that of the first finding about training.
        has_refused_updates: whether `bad_update` has kept one from being applied.
        sound_until: the time after which the variables may not have been sound.
    """

    is_on: bool
    finding: str | None
    skipped_updates: int
    updates: int
    ending: str | None
    carried_on: bool
    first_bad_update: int | None
    has_refused_updates: bool
    sound_until: float

    @property
    def is_about_training(self) -> bool:
        """Whether a finding is, and not only about validation or predictions."""
        return self.first_bad_update is not None

    @property
    def has_ended_badly(self) -> bool:
        return self.ending not in (None, RESTARTED)


def read(log: Log) -> Watched:
    tracks = [track for track in log.tracks if track.tag.startswith(names.WATCH)]
    ends = [t.tally.abandoned_at for t in tracks if t.tally and t.tally.abandoned_at is not None]
    logged = [found for found in log.findings if found.time > max(ends, default=0)]
    refusals = [found for found in logged if found.text.startswith(findings.STOPPING)]
    stops = sorted([*refusals, *filter(None, [log.stop])], key=lambda stop: stop.time)
    resumed = [stop for stop in stops if _is_resumed(log, stop)]
    stop = stops[-1] if stops and stops[-1] not in resumed else None
    told = [found for found in logged if found not in refusals]
    current = [found for found in told if not resumed or found.time > resumed[-1].time]
    of_training = [found for found in current if is_about_training(found.text)]
    counters = [track for track in tracks if track.tag.endswith(names.SKIPS)]
    blown_up_at = _blown_up_at(tracks, of_training)

    ending = None
    if stop:
        ending = BY_BAD_UPDATE if stop in refusals else BY_STOP_AFTER
    elif of_training and blown_up_at is not None:
        ending = BLOWN_UP
    elif of_training and any(map(_ends_in_skips, counters)):
        ending = SKIPPING
    elif any(findings.STILL_HOLDS in found.text for found in current):
        ending = SPOILED
    elif resumed and not current:
        ending = RESTARTED
    texts = _to_show(current or told) + ([stop.text] if stop and stop.text else [])
    spoiling = [found.time for found in of_training if not _is_undone(found)]
    return Watched(
        is_on=bool(tracks or log.findings),
        finding="\n\n".join(texts) or None,
        skipped_updates=int(sum(counter.gauge.total for counter in counters if counter.gauge)),
        updates=sum(counter.steps[-1] for counter in counters),
        ending=ending,
        carried_on=ending is None and any(findings.GOES_ON in found.text for found in current),
        first_bad_update=min((found.update for found in of_training), default=None),
        has_refused_updates=bool(refusals) or any(map(_is_undone, of_training)),
        sound_until=min([blown_up_at or math.inf, *spoiling]),
    )


def is_about_training(finding: str) -> bool:
    """Whether any of the findings in this text is."""
    openings = tuple(findings.OUTSIDE_TRAINING.values())
    return any(not text.startswith(openings) for text in finding.split("\n\n"))


def _to_show(found: list[LoggedFinding]) -> list[str]:
    texts = list(dict.fromkeys(logged.text for logged in sorted(found)))
    # A worker that only suffered from another's bad update points at that one's finding.
    return ([text for text in texts if findings.ELSEWHERE not in text] or texts)[:_MOST_SHOWN]


def _is_resumed(log: Log, stop: LoggedFinding) -> bool:
    """One more record in the same file may be no more than a program's last words."""

    def goes_on(track: Track) -> bool:
        later = sum(time > stop.time for time in track.times[-2:])
        is_new = track.tag.startswith(names.WATCH) or track.source != stop.source
        return later >= (1 if is_new else 2) and track.steps[-1] not in track.bad

    return any(map(goes_on, log.tracks))


def _blown_up_at(tracks: list[Track], found: list[LoggedFinding]) -> float | None:
    """The log lacks the size from before the first update, but a finding may have known it."""
    norms = [track.gauge for track in tracks if track.tag.endswith(names.WEIGHT_NORM)]
    times = [gauge.blown_up_at for gauge in norms if gauge and gauge.blown_up_at is not None]
    is_told = any(findings.BLOWN_UP in logged.text for logged in found)
    if is_told and any(gauge and (gauge.first or 0) >= blowup.FACTOR for gauge in norms):
        times += [track.times[0] for track in tracks]
    return min(times, default=None)


def _is_undone(found: LoggedFinding) -> bool:
    """An update that was not applied has spoiled nothing."""
    return findings.GOES_ON in found.text or findings.STOPS in found.text


def _ends_in_skips(counter: Track) -> bool:
    latest = [0.0, *counter.magnitudes][-1 - LASTING_RECORDS :]
    return len(latest) > 1 and all(later > earlier for earlier, later in zip(latest, latest[1:]))
