"""Lets a job of the writer thread have the devices to itself, by holding the program."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator

from .._tf import frames
from . import worker, writer_thread

PATIENCE_SECONDS = 5.0
"""A program that takes longer to reach its next step, or a flush, is not waited for."""
IDLE_SECONDS = 0.25
"""Nor is one that stays out of TensorFlow for this long. It may have left its loop."""

_is_asked = False
_has_timed_out = False


@contextlib.contextmanager
def program_paused() -> Iterator[None]:
    """Waits until the program is itself waiting for the writer thread, and so runs no step.

    Any other thread is the program's own, and needs no pause.
    """
    global _is_asked, _has_timed_out
    if not writer_thread.thread.is_current():
        yield
        return
    _is_asked = True
    try:
        _has_timed_out = not _wait_for_the_program()
        yield
    finally:
        _is_asked = False
        _has_timed_out = False


def _wait_for_the_program() -> bool:
    start = time.monotonic()
    last_busy = start
    while not (writer_thread.thread.is_awaited or worker.exiting):
        time.sleep(0.001)
        now = time.monotonic()
        if frames.is_any_thread_in_tensorflow():
            last_busy = now
        if now - start > PATIENCE_SECONDS or now - last_busy > IDLE_SECONDS:
            return False
    return True


def is_paused() -> bool:
    """Inside `program_paused`: whether the program did come to a halt."""
    return not (_has_timed_out and writer_thread.thread.is_current())


def is_between_steps() -> bool:
    """Inside `program_paused`: whether the program has come to a halt outside any function."""
    return is_paused() and not writer_thread.running_callbacks


def pause_if_asked() -> None:
    """For the program, before a step."""
    if _is_asked:
        writer_thread.catch_up()
