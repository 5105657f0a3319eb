"""Programs that change their weights without an optimizer, as with `assign_sub`."""

from __future__ import annotations

import atexit

import numpy as np

from ..._core import ledger, options
from ..._core.records import Told
from .. import explaining, watcher
from ..decide import findings
from ..output import logs
from .pending_gradients import BadGradients


class Seen:
    """Whether the process has computed any gradients, and whether it has called any optimizer."""

    gradients = False
    update = False


seen = Seen()


def announce_if_applied(bad: BadGradients, before: np.ndarray | float, now: np.ndarray) -> None:
    """Explains, once, bad gradients that have reached the weights past every optimizer.

    `before` and `now` are the sizes of those weights.
    """
    if not (np.isfinite(before) & ~np.isfinite(now)).any():
        return
    description = bad.description
    # Once an optimizer has spoiled the weights, all later gradients are bad for that reason.
    spoiled = watcher.spoiled_weights()
    is_explained = any(key in spoiled for keys in description.identities for key in keys)
    if not is_explained and ledger.is_first_time("watch", "by hand"):
        diagnosis = explaining.run_replay(bad.diagnose)
        finding = findings.of_update_by_hand(description, bad.reading, diagnosis)
        logs.announce(logs.likeliest_sink(), Told(finding), description.options, diagnosis.sources)


def say_it_cannot_skip() -> None:
    if options.current().bad_update != "apply" and ledger.is_first_time("watch", "skip by hand"):
        ledger.say("this step changes its weights without an optimizer, so it cannot be skipped.")


@atexit.register
def say_if_nothing_was_watched() -> None:
    if seen.gradients and not seen.update and options.current().watch:
        ledger.collect()  # so that a finding comes first
        ledger.say(
            "watch saw gradients, but no optimizer applied them. It cannot log, stop or skip "
            "updates that are made by hand."
        )
