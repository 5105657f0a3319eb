"""Notices TF2 summaries that are built into a Session's graph and never run.

In graph mode `tf.summary.scalar` only adds an op. A program that logs as if it were eager writes
nothing, and stock says nothing.
"""

from __future__ import annotations

import atexit
import collections

from .._core import ledger
from .._core.guard import Fault, report
from .._tf.types import Int

_STEPS_OF_A_LOOP = 3
"""A tag that is built for this many constant steps is being logged in eager style."""

_ADVICE = "in graph mode, run writer.init() once, and then the op that each summary returns"

_steps: dict[str, set[int]] = collections.defaultdict(set)
"""For each tag that has been built: the first few constant steps that it was given."""
_ran: set[str] = set()


def note_built(tag: str, step: Int | None) -> None:
    steps = _steps[tag]
    if not isinstance(step, int):
        return
    is_known = len(steps) == _STEPS_OF_A_LOOP
    if not is_known:
        steps.add(step)
    if len(steps) < _STEPS_OF_A_LOOP or tag in _ran:
        return
    ledger.collect()
    if tag not in _ran:
        detail = f"no Session has run this summary, which was built for {len(steps)} steps"
        lost = 1 if is_known else len(steps)
        report(tag, Fault("not run", detail, _ADVICE, None, lost))


def note_run(tag: str) -> None:
    _ran.add(tag)


@atexit.register
def say_if_none_ran() -> None:
    ledger.collect()
    is_told = any(len(steps) == _STEPS_OF_A_LOOP for steps in _steps.values())
    if _steps and not _ran and not is_told:
        ledger.say(
            f"no Session wrote '{next(iter(_steps))}' or any other TF2 summary of its graph; "
            f"{_ADVICE}."
        )
