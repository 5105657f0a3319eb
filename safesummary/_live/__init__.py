"""From a measurement to the disk, where Python is at hand: eagerly and in `tf.function`."""

from .batch import send
from .deliver import log_scalar, log_text
from .flusher import stop_if_diverged
from .sink import Sink, sinks

__all__ = ["Sink", "log_scalar", "log_text", "send", "sinks", "stop_if_diverged"]
