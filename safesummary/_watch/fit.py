"""Follows Keras' `fit`: which epoch and batch it is at, and how it ends when it is stopped."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence

from .. import _tf
from .._core import ledger
from .._tf import tf
from .._tf.types import Tensor
from . import watcher
from .history import Position

_BATCHES = 1 << 32


class _Fit(threading.local):
    callbacks: Any = None
    """Keras' `CallbackList`, while this thread is in `fit`."""
    epoch = 0
    batch = 0


_fit = _Fit()
_steps_per_call: list[int] = []
"""Of each `fit` in progress. Not in `_fit`, because a replica is traced on a thread of its own."""


class Clock:
    """Dates the updates of one trace, whose readings may arrive several batches late."""

    def __init__(self) -> None:
        self._last, self._repeats = 0, 0
        self._per_call = _steps_per_call[-1] if _steps_per_call else 0

    def stamp(self) -> list[Tensor]:
        """What to send along with a reading."""
        return [_tf.at_call_time("watch_position", _now, tf.int64)] if self._per_call else []

    def now(self) -> Position | None:
        """For an eager update, whose reading is never late."""
        return Position(_fit.epoch, _fit.batch) if _fit.epoch else None

    def read(self, sent: Sequence[Tensor]) -> Position | None:
        stamp = int(sent[0]) if sent else 0
        self._last, self._repeats = stamp, self._repeats + 1 if stamp == self._last else 0
        epoch, batch = divmod(stamp, _BATCHES)
        return Position(epoch, batch + min(self._repeats, self._per_call - 1)) if epoch else None


def fit(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    outer = dict(vars(_fit))
    vars(_fit).clear()
    steps = getattr(model, "steps_per_execution", 1)
    steps = getattr(model, "_steps_per_execution", steps)  # Keras 2's variable
    _steps_per_call.append(int(steps.numpy() if hasattr(steps, "numpy") else steps or 1))
    try:
        history = stock(model, *args, **kwargs)
    except (ledger.Diverged, tf.errors.OpError) as error:
        # With several steps a call, `Diverged` is raised inside the graph, which only quotes it.
        if _fit.callbacks is not None and "safesummary: stopping" in str(error):
            _fit.callbacks.on_train_end()
        raise
    finally:
        _steps_per_call.pop()
        vars(_fit).clear()
        vars(_fit).update(outer)
    for attribute in list(vars(model).values()):  # a GAN has optimizers of its own
        watcher.stop_if_diverged(attribute)
    return history


def begin_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, *a: Any, **k: Any) -> None:
    _fit.callbacks, _fit.epoch = callbacks, epoch + 1
    stock(callbacks, epoch, *a, **k)


def begin_batch(stock: Callable[..., None], callbacks: Any, batch: int, *a: Any, **k: Any) -> None:
    _fit.batch = batch + 1
    stock(callbacks, batch, *a, **k)


def end(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    _fit.callbacks = None
    ledger.collect()  # the last readings, while a callback's writer is still open
    stock(callbacks, *args, **kwargs)


def _now() -> Tensor:
    with tf.device("cpu:0"):
        return tf.constant(_fit.epoch * _BATCHES + _fit.batch, tf.int64)
