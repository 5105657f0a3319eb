"""Lets a job of the writer thread have the devices to itself, by holding the program."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator

from . import worker, writer_thread

PATIENCE_SECONDS = 5.0
"""A program that takes longer to reach its next step, or a flush, is not waited for."""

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
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not (writer_thread.thread.is_awaited or worker.exiting or _has_timed_out):
            time.sleep(0.001)
            _has_timed_out = time.monotonic() > deadline
        yield
    finally:
        _is_asked = False
        _has_timed_out = False


def is_paused() -> bool:
    """Inside `program_paused`: whether the program did come to a halt."""
    return not (_has_timed_out and writer_thread.thread.is_current())


def pause_if_asked() -> None:
    """For the program, before a step."""
    if _is_asked:
        writer_thread.catch_up()
