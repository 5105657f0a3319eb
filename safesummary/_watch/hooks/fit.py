"""Around Keras' `fit`: which epoch and batch it is at, and how it ends when it is stopped."""

from __future__ import annotations

import threading
from typing import Any, Callable

from ..._core import ledger, options
from ..._tf import tf
from .. import watcher
from ..step import progress
from ..types import Position


class _Fit:
    """One running `fit`.

    Attributes:
        callbacks: Keras' `CallbackList`, from the first epoch until it is told that training ends.
        epoch: counting from 1.
    """

    def __init__(self, where: progress.Progress) -> None:
        self.progress = where
        self.callbacks: Any = None
        self.epoch = 0


class _ThisThread(threading.local):
    fit: _Fit | None = None


_this_thread = _ThisThread()


def fit(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _this_thread.fit
    with progress.of_fit(model, _steps_per_call(model)) as where:
        running = _Fit(where)
        _this_thread.fit = running
        try:
            history = stock(model, *args, **kwargs)
        except (ledger.Diverged, tf.errors.OpError) as error:
            # With several steps a call, `Diverged` is raised in the graph, which only quotes it.
            if running.callbacks is not None and "safesummary: stopping" in str(error):
                running.callbacks.on_train_end()
            raise
        finally:
            _this_thread.fit = outer
    _stop_if_diverged(model)
    return history


def _steps_per_call(model: Any) -> int:
    steps = getattr(model, "steps_per_execution", 1)
    steps = getattr(model, "_steps_per_execution", steps)  # Keras 2's variable
    return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)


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
    running = _this_thread.fit
    if running:
        running.callbacks = callbacks
        running.epoch = epoch + 1
    stock(callbacks, epoch, *a, **k)


def begin_batch(stock: Callable[..., None], callbacks: Any, batch: int, *a: Any, **k: Any) -> None:
    running = _this_thread.fit
    if running:
        running.progress.move_to(Position(running.epoch, batch + 1))
    stock(callbacks, batch, *a, **k)


def end(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if _this_thread.fit:
        _this_thread.fit.callbacks = None
    ledger.collect()  # the last readings, while a callback's writer is still open
    stock(callbacks, *args, **kwargs)
