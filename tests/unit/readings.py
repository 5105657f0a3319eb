"""Plain data for the tests of watch's decisions and wording."""

import numpy as np

from safesummary._core.options import Options
from safesummary._watch.decide.arrays import facts_of
from safesummary._watch.types import Description, Reading

NAN = float("nan")
INF = float("inf")


def description(bad_update="apply", **changes):
    """That of an optimizer with the one weight 'w'."""
    options = Options(watch=True, bad_update=bad_update)
    return Description(["w"], [[7]], [True], optimizer="SGD", options=options)._replace(**changes)


def reading(number, gradient=1.0, weight=1.0, **changes):
    """That of a healthy update, unless its `gradient` is not finite."""
    healthy = Reading(
        number=number,
        bad=not np.isfinite(gradient),
        alarm=False,
        skipped=False,
        loss=0.5,
        rate=0.1,
        scale=1.0,
        gradient_scale=1.0,
        gradients=np.array([gradient]),
        weights=np.array([weight]),
        state=np.array([]),
    )
    return healthy._replace(**changes)


def facts(*values):
    return facts_of(np.float32(values))
