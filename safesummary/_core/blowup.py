"""The one definition of a blow-up, which watch, the report and the checkpoint keeper share.

A size is a norm or a largest absolute value. It has blown up if it is `FACTOR` times its usual
size. A usual size below 1 counts as 1, because a healthy bias grows from 0 by any factor.

A *spike* is one gradient norm over `FACTOR` times the recent peak. That peak is the largest norm
of the updates that were applied. It fades with each of them, and it too counts as at least 1.
"""

from __future__ import annotations

import statistics
from typing import Any, Callable, Sequence

FACTOR = 100
HUGE = 1e12
"""With no earlier size to compare with, only this much counts as a blow-up."""
GROWING = 1.1
"""A blow-up began with the last unbroken row of sizes that each grew by this factor."""
SUSTAINED = 5
"""A blow-up is sustained once it has lasted for this many sizes in a row."""
WARM_UP = 10
"""The first so many updates only set the peak."""
FADING = 0.99
MOST_SPIKES = 3
"""After so many skipped spikes in a row, their size is the new peak."""


def usual(earlier: Sequence[float]) -> float:
    """The median of the older half of `earlier`, which a blow-up at the end leaves untouched."""
    return statistics.median_low(earlier[: (len(earlier) + 1) // 2])


def has_blown_up(size: float, earlier: Sequence[float] = ()) -> bool:
    """`earlier` are finite sizes of the same thing, oldest first. NaN and Inf have blown up.

    >>> has_blown_up(3e4, [0.5, 0.6]), has_blown_up(40, [0.001]), has_blown_up(3e4)
    (True, False, False)
    """
    return not size < (FACTOR * max(usual(earlier), 1.0) if len(earlier) else HUGE)


def is_spike(norm: Any, peak: Any, applied: Any) -> Any:
    """For numbers or tensors. `applied` is how many updates have gone into the `peak`.

    >>> is_spike(500, 2.0, 50), is_spike(500, 9.0, 50), is_spike(500, 2.0, 3)
    (True, False, False)
    """
    return (norm > FACTOR * peak) & (applied >= WARM_UP)


def next_peak(norm: Any, peak: Any, maximum: Callable[[Any, Any], Any] = max) -> Any:
    return maximum(maximum(FADING * peak, norm), 1.0)
