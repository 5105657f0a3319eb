"""Tells an exception that the program's signal handler raised from one of our own."""

from __future__ import annotations

import signal
import traceback
from types import FrameType


def raised_by_handler(error: BaseException) -> bool:
    """Python runs a handler on top of whatever code it interrupts, which may be ours."""
    handlers = [signal.getsignal(number) for number in signal.Signals]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code in codes or _was_given(frame, interrupted)
        for interrupted, frame in zip(frames, frames[1:])
    )


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """This finds a handler that has since uninstalled itself: it was passed the frame below it."""
    values = (value if type(value) is tuple else (value,) for value in frame.f_locals.values())
    return any(value is interrupted for group in values for value in group)
