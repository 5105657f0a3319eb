"""Programs that change their weights without an optimizer, as with `assign_sub`."""

from __future__ import annotations

import atexit
from typing import Callable

from .._core import ledger, options
from . import findings, logs, monitor
from .check import Reading, Update
from .description import Description, describe
from .diagnosis import Diagnosis


class _NoOptimizer:
    pass


class _Seen:
    """In this process."""

    gradients = update = False


seen = _Seen()


def describe_gradients(update: Update) -> Description:
    return describe(update, _NoOptimizer())


def announce(description: Description, reading: Reading, diagnose: Callable[[], Diagnosis]) -> None:
    """Explains, once, bad gradients that have reached the weights past every optimizer."""
    # Once an optimizer has spoiled the weights, all later gradients are bad for that reason.
    spoiled = monitor.spoiled_weights()
    is_explained = any(key in spoiled for keys in description.identities for key in keys)
    if not is_explained and ledger.is_first_time("watch", "by hand"):
        finding = findings.of_update_by_hand(description, reading, diagnose())
        logs.announce(logs.likeliest_sink(), finding)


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
