"""Follows Keras' `fit`: which epoch and batch it is at, and how it ends when it is stopped."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

from .._core import ledger, options
from .._live import writer_thread
from .._tf import tf
from . import watcher
from .history import Position


class _Progress:
    """Where a model's `fit` was when it made the call whose readings are now being received."""

    position: Position | None = None
    steps_per_call = 1

    def move_to(self, position: Position | None) -> None:
        """The writer thread does it, in order with the readings, so the step needs no input."""
        writer_thread.hand_over(functools.partial(setattr, self, "position", position), ())


class _Fit(threading.local):
    callbacks: Any = None
    """Keras' `CallbackList`, while this thread is in `fit`."""
    progress: _Progress | None = None
    epoch = 0


_fit = _Fit()
_by_model: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
_in_progress: list[_Progress] = []
"""Of each running `fit`. Not in `_fit`, because a replica runs on a thread of its own."""


class Clock:
    """Dates the updates of one trace, whose readings may arrive several batches late."""

    def __init__(self) -> None:
        self._progress = _fit.progress or (_in_progress[-1] if _in_progress else _Progress())
        self._last: Position | None = None
        self._repeats = 0

    def read(self) -> Position | None:
        """Call it once for each reading."""
        first = self._progress.position
        self._last, self._repeats = first, self._repeats + 1 if first is self._last else 0
        later = min(self._repeats, self._progress.steps_per_call - 1)
        return first and Position(first.epoch, first.batch + later)


def fit(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    outer = dict(vars(_fit))
    vars(_fit).clear()
    steps = getattr(model, "steps_per_execution", 1)
    steps = getattr(model, "_steps_per_execution", steps)  # Keras 2's variable
    progress = _fit.progress = _by_model.setdefault(model, _Progress())
    progress.steps_per_call = int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)
    _in_progress.append(progress)
    try:
        history = stock(model, *args, **kwargs)
    except (ledger.Diverged, tf.errors.OpError) as error:
        # With several steps a call, `Diverged` is raised inside the graph, which only quotes it.
        if _fit.callbacks is not None and "safesummary: stopping" in str(error):
            _fit.callbacks.on_train_end()
        raise
    finally:
        _in_progress.remove(progress)
        progress.move_to(None)
        vars(_fit).clear()
        vars(_fit).update(outer)
    _stop_if_diverged(model)
    return history


def train_on_batch(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(model, *args, **kwargs)
    if options.current().bad_update == "stop":
        ledger.collect()  # the call has already waited for the device, to return its loss
        _stop_if_diverged(model)
    return result


def _stop_if_diverged(model: Any) -> None:
    for attribute in list(vars(model).values()):  # a GAN has optimizers of its own
        watcher.stop_if_diverged(attribute)


def begin_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, *a: Any, **k: Any) -> None:
    _fit.callbacks, _fit.epoch = callbacks, epoch + 1
    stock(callbacks, epoch, *a, **k)


def begin_batch(stock: Callable[..., None], callbacks: Any, batch: int, *a: Any, **k: Any) -> None:
    if _fit.progress:
        _fit.progress.move_to(Position(_fit.epoch, batch + 1))
    stock(callbacks, batch, *a, **k)


def end(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    _fit.callbacks = None
    ledger.collect()  # the last readings, while a callback's writer is still open
    stock(callbacks, *args, **kwargs)
