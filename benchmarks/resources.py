"""Waiting for the device, and measuring memory."""

from __future__ import annotations

import contextlib
import ctypes
import pathlib
import re

import tensorflow as tf

from safesummary._live import flushing
from safesummary._live.sink import sinks

IS_V1 = tf.__version__.startswith("1.")
ON_GPU = bool(tf.config.experimental.list_physical_devices("GPU"))
_PROC = pathlib.Path("/proc/self")


def sync() -> None:
    """Waits for the device, and for safesummary's threads, whose work is part of its cost."""
    for sink in sinks():
        flushing.flush(sink)
    if ON_GPU and not IS_V1:
        tf.test.experimental.sync_devices()


def resident_mb(field: str = "VmRSS") -> float | None:
    if not _PROC.exists():
        return None
    return (
        int(re.search(rf"{field}:\s*(\d+)", (_PROC / "status").read_text()).group(1)) * 1024 / 1e6
    )


def extra_mb(action) -> float | None:
    """How far `action` pushes the device's memory above where it stood; None if unknown."""
    if ON_GPU and not IS_V1:
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        action()
        sync()
        return (tf.config.experimental.get_memory_info("GPU:0")["peak"] - before) / 1e6
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
        (_PROC / "clear_refs").write_text("5")
        before = resident_mb()
        action()
        return resident_mb("VmHWM") - before
    return None
