"""The one definition of a blow-up, which watch, the report and the checkpoint keeper share.

A size is a norm or a largest absolute value. It has blown up if it is `FACTOR` times its usual
size. A usual size below 1 counts as 1, because a healthy bias grows from 0 by any factor.
"""

from __future__ import annotations

import statistics
from typing import Sequence

FACTOR = 100
HUGE = 1e12
"""With no earlier size to compare with, only this much counts as a blow-up."""
GROWING = 1.1
"""A blow-up began with the last unbroken row of sizes that each grew by this factor."""
SUSTAINED = 5
"""A blow-up is sustained once it has lasted for this many sizes in a row."""


def usual(earlier: Sequence[float]) -> float:
    """The median of the older half of `earlier`, which a blow-up at the end leaves untouched."""
    return statistics.median_low(earlier[: (len(earlier) + 1) // 2])


def has_blown_up(size: float, earlier: Sequence[float] = ()) -> bool:
    """`earlier` are finite sizes of the same thing, oldest first. NaN and Inf have blown up.

    >>> has_blown_up(3e4, [0.5, 0.6]), has_blown_up(40, [0.001]), has_blown_up(3e4)
    (True, False, False)
    """
    return not size < (FACTOR * max(usual(earlier), 1.0) if len(earlier) else HUGE)
