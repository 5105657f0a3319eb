"""Bounds how long a replay may hold the program up."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Iterator

from ..._live import worker

SECONDS = 10.0
STEPS = 20
"""A replay may take `SECONDS`, or as long as so many steps, whichever is longer."""
OPS_FOR_A_BAD_BATCH = 5000
"""If the batch holds NaN, a replay only confirms that as the cause. That is worth so many ops."""
_AFTER_CTRL_C = 0.5
_RECENT = 2.0
"""A Ctrl-C of so many seconds before a replay began still counts."""


class Spent(Exception):
    """The replay must end. The message says why, as the end of a sentence."""


class _ThisThread(threading.local):
    began = 0.0
    seconds = math.inf


_this_thread = _ThisThread()


@contextlib.contextmanager
def for_steps_of(seconds: float | None) -> Iterator[None]:
    """Starts the clock for steps of so many `seconds`. With None, only the sources are wanted."""
    _this_thread.began = time.monotonic()
    _this_thread.seconds = -1.0 if seconds is None else max(SECONDS, STEPS * seconds)
    try:
        yield
    finally:
        _this_thread.seconds = math.inf


def check() -> None:
    """Runs before each op of a replay."""
    began = _this_thread.began
    now = time.monotonic()
    if now - began > _this_thread.seconds:
        raise Spent(f"that took longer than {_this_thread.seconds:.0f} s")
    interrupted = worker.interrupted_at
    if interrupted > began - _RECENT and now > max(began, interrupted) + _AFTER_CTRL_C:
        raise Spent("the program was interrupted")
