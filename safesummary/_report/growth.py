"""Which tags' values were growing, and how fast."""

from __future__ import annotations

import re
import sys

from .._core import blowup, roles
from .results import Growth
from .track import Track

WINDOW = 12
NOTABLE = 2

_SHOWN = 3
_NEAR_ZERO = 0.01
_STEADY = 5
_FAR = 10
"""Growth to less than an earlier peak counts only if it is steady, and the peak not far off."""
_LEAP = 5


def before(track: Track, end: int, clock: str) -> Growth | None:
    """Over the last records before index `end`, if the values at least doubled."""
    known = [i for i in range(end) if track.magnitudes[i]][-WINDOW:]
    if not known or roles.of(track.tag) == roles.COUNTER:
        return None
    magnitudes = [track.magnitudes[i] for i in known]
    factor = min(magnitudes[-1] / magnitudes[0], sys.float_info.max)
    growth = Growth(track.tag, factor, [track.steps[i] for i in known], magnitudes, clock)
    # A noisy tag is often many times its value of a moment ago, and that says nothing.
    peak = max([track.forgotten_peak, *track.magnitudes[: known[-1]]])
    latest = magnitudes[-_STEADY:]
    is_steady = len(latest) == _STEADY and latest == sorted(set(latest))
    is_news = magnitudes[-1] >= peak or (is_steady and magnitudes[-1] * _FAR >= peak)
    return growth if is_news and steepness(growth) >= NOTABLE else None


def leap_of_the_rate(track: Track, end: int, clock: str) -> Growth | None:
    """The latest leap of a learning rate, from one record to the next, shortly before `end`."""
    if roles.of(track.tag) != roles.RATE:
        return None
    for index in reversed(range(max(end - WINDOW, 1), end)):
        before, after = track.magnitudes[index - 1 : index + 1]
        if after >= _LEAP * before > 0:
            steps = list(track.steps[index - 1 : index + 1])
            return Growth(track.tag, after / before, steps, [before, after], clock)
    return None


def steepness(growth: Growth) -> float:
    """The factor, but from 1 for what starts near zero: every healthy bias grows many times."""
    first = growth.magnitudes[0]
    from_zero = first < _NEAR_ZERO or re.search("bias|beta", growth.tag.lower())
    if from_zero and roles.of(growth.tag) != roles.RATE:
        return growth.magnitudes[-1] / max(first, 1.0)
    return growth.factor


def is_explosive(growth: Growth) -> bool:
    """A learning rate rises by design, as it warms up."""
    *earlier, last = growth.magnitudes
    return blowup.has_blown_up(last, earlier[:1]) and roles.of(growth.tag) != roles.RATE


def fastest(found: list[Growth]) -> list[Growth]:
    return sorted(found, key=lambda growth: -growth.factor)[:_SHOWN]
