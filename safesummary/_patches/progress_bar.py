"""Keeps a message from starting in the middle of the line of Keras' progress bar."""

from __future__ import annotations

from typing import Callable

from .._core import messages


def print_msg(stock: Callable[..., None], message: object, line_break: bool = True) -> None:
    """Around the function through which Keras prints."""
    is_open = not line_break and not str(message).endswith("\n")
    messages.terminal.has_open_line |= is_open  # another thread may speak while this one prints
    stock(message, line_break=line_break)
    messages.terminal.has_open_line = is_open
