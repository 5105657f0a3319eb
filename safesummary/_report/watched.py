"""What a log shows of `--watch`: its findings, and the updates that it skipped."""

from __future__ import annotations

from typing import NamedTuple

from .._core import findings
from . import names
from .reading import Log
from .track import LASTING_RECORDS, Track

_MOST_SHOWN = 3


class Watched(NamedTuple):
    is_on: bool
    finding: str | None
    skipped_updates: int
    updates: int
    carried_on: bool
    """Whether bad updates were skipped, and good ones followed."""


def read(log: Log) -> Watched:
    tracks = [track for track in log.tracks if track.tag.startswith(names.WATCH)]
    ends = [t.tally.abandoned_at for t in tracks if t.tally and t.tally.abandoned_at is not None]
    current = [logged for logged in log.findings if logged.time > max(ends, default=0)]
    texts = list(dict.fromkeys(logged.text for logged in sorted(current)))
    stops = [text for text in texts if text.startswith(findings.STOPPING)]
    causes = [text for text in texts if text not in stops]
    # A worker that only suffered from another's bad update points at that one's finding.
    causes = [text for text in causes if findings.ELSEWHERE not in text] or causes
    counters = [track for track in tracks if track.tag.endswith("/skipped_updates")]
    return Watched(
        is_on=bool(tracks or log.findings),
        finding="\n\n".join(causes[:_MOST_SHOWN] + stops[-1:]) or None,
        skipped_updates=int(sum(counter.magnitudes[-1] for counter in counters)),
        updates=sum(counter.steps[-1] for counter in counters),
        carried_on=not stops
        and not any(map(_ends_in_skips, counters))
        and any(findings.GOES_ON in text for text in texts)
        and not any(findings.STILL_HOLDS in text for text in texts),
    )


def _ends_in_skips(counter: Track) -> bool:
    latest = [0.0, *counter.magnitudes][-1 - LASTING_RECORDS :]
    return latest[-1] - latest[0] >= len(latest) - 1
