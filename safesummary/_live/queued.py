"""Keeps what an op or a call was given alive until it has run, under asynchronous execution too.

The ring and the relay know that their tensors are in use from the references to them. TensorFlow
drops its own as soon as it has queued the work.
"""

from __future__ import annotations

import contextlib
import threading

from .._tf import executors, tf
from .._tf.types import Tensor


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.held: list[Tensor] = []


_this_thread = _ThisThread()


def hold(tensor: Tensor) -> Tensor:
    """Gives back `tensor`, which is about to be passed to an op or a call."""
    if executors.is_asynchronous():
        _this_thread.held.append(tensor)
    elif _this_thread.held:
        _this_thread.held.clear()
    return tensor


def finish() -> None:
    """Waits for all that this thread has queued. An error there is the program's, and is raised."""
    try:
        executors.wait()
    finally:
        _this_thread.held.clear()


def finish_quietly() -> None:
    """`finish`, but an error is left for the program's next op to raise."""
    with contextlib.suppress(tf.errors.OpError):
        finish()
