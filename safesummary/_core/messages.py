"""How a message reaches the user, and the wording that Python and graphs share."""

from __future__ import annotations

import logging
import sys
import threading
from typing import Sequence

from . import tags

_HANDLER_SECONDS = 0.2


class _Terminal:
    """Knows whether a progress bar has left the cursor in the middle of a line."""

    has_open_line = False

    def take_open_line(self) -> bool:
        was_open = self.has_open_line
        self.has_open_line = False
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        return was_open or bool(getattr(tqdm, "_instances", None))


terminal = _Terminal()


class _Stderr(logging.Handler):
    """Prints each message once, unformatted, and hands it to the program's other handlers.

    Plain propagation would print `WARNING:safesummary:safesummary: ...` as soon as anything
    calls `logging.basicConfig`, which absl does on its first warning.
    """

    def handle(self, record: logging.LogRecord) -> bool:
        printer = logging.StreamHandler(sys.stderr)
        if terminal.take_open_line():
            printer.setFormatter(logging.Formatter("\n%(message)s"))
        printer.emit(record)
        for handler in logging.getLogger().handlers:
            stream = getattr(getattr(handler, "python_handler", handler), "stream", None)
            if stream not in (sys.stderr, sys.__stderr__) and record.levelno >= handler.level:
                _pass_on(handler, record)
        return True


def _pass_on(handler: logging.Handler, record: logging.LogRecord) -> None:
    """Does not wait long for the handler's lock, whose holder may be waiting for our thread."""
    lock = handler.lock or threading.Lock()
    if not lock.acquire(timeout=_HANDLER_SECONDS):
        threading.Thread(target=handler.handle, args=[record], daemon=True).start()
        return
    try:
        if handler.filter(record):
            handler.emit(record)
    finally:
        lock.release()


logger = logging.getLogger("safesummary")
logger.addHandler(_Stderr())
logger.propagate = False
logger.setLevel(logger.level or logging.WARNING)

MOST_NAMED = 5
"""When many tags go bad together, this many are named and the rest are counted."""


def say(message: str) -> None:
    logger.warning("safesummary: %s", tags.printable(message))


class _KerasEpochs:
    """The tags whose steps are Keras' epochs, which it logs from 0 and prints from 1."""

    def __init__(self) -> None:
        self.is_being_logged = False
        self.tags: set[str] = set()


keras_epochs = _KerasEpochs()


def place(tag: str, step: int | None, run: str = "") -> str:
    when = "" if step is None else f" at step {step}"
    if step is not None and tag in keras_epochs.tags:
        when = f" at epoch {step + 1}"
    return when + (f" in {run}" if run else "")


def nonfinite(tag: str, where: str, tally: Sequence[object], remedy: str) -> str:
    size, nan, posinf, neginf = tally
    return (
        f"'{tag}' is not finite{where}: {nan} NaN, {posinf} +Inf and {neginf} -Inf out of {size}; "
        f"{remedy}. See {tags.companion(tag, tags.FRACTION)}"
    )


def stopping(tag: str, limit: int) -> str:
    return f"safesummary: stopping: '{tag}' was not finite in {limit} records in a row."
