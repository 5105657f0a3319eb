"""Where the ops of a check go, so that a GPU does not wait for them."""

from __future__ import annotations

import contextlib
from typing import ContextManager

from ..._tf import devices, in_xla, tf

_SMALL = 4096


def avoids_branches() -> bool:
    """True under XLA on a GPU, where a branch or a loop makes the launching thread wait."""
    return in_xla() and devices.is_gpu("")


def is_small(spec: tf.TensorSpec) -> bool:
    """Whether a plain op on so few values costs a CPU less time and memory than a branch does."""
    size = spec.shape.num_elements()
    return size is not None and size <= _SMALL and not (in_xla() or devices.is_gpu(""))


def on_host() -> ContextManager[None]:
    """A scope for ops on the host, so that a GPU waits for no predicate. XLA has no host."""
    plain = in_xla() or tf.executing_eagerly()
    return contextlib.nullcontext() if plain else tf.device(devices.HOST)
