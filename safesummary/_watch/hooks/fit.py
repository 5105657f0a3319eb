"""Around Keras' `fit`: which epoch and batch it is at, and how it ends when it is stopped."""

from __future__ import annotations

import numbers
import threading
from typing import Any, Callable

from ..._core import ledger, options, records
from ..._live import flushing
from ..._tf import tf
from ..._tf.training import keras_calls
from .. import watcher
from ..guarding import warn_on_error
from ..output import attempts
from ..step import progress
from ..types import Position
from . import late_options
from .fit_logs import EpochLogs, Logs

_ARGUMENTS = {"x": 0, "y": 1, "epochs": 3, "class_weight": 9, "sample_weight": 10}
"""The position of each among those of `fit`."""


class _Fit:
    """One running `fit`.

    Attributes:
        callbacks: Keras' `CallbackList`, from the first epoch until it is told that training ends.
        position: its epoch is 0 before the first.
        logs: those of this epoch, if updates can be skipped.
    """

    def __init__(self, model: Any, where: progress.Progress, position: Position) -> None:
        self.model = model
        self.progress = where
        self.callbacks: Any = None
        self.position = position
        self.logs: EpochLogs | None = None


class _ThisThread(threading.local):
    fit: _Fit | None = None


_this_thread = _ThisThread()


def fit(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    late_options.refresh(model, "train_function")
    outer = _this_thread.fit
    with progress.of_fit(model, keras_calls.steps_per_call(model)) as where:
        by_position = {name: args[at] for name, at in _ARGUMENTS.items() if at < len(args)}
        given = {"epochs": 1, **by_position, **kwargs}
        epochs = int(given["epochs"]) if isinstance(given["epochs"], numbers.Integral) else None
        data = [(name, given.get(name)) for name in ("x", "y", "sample_weight")]
        start = Position(0, 0, given.get("class_weight") is not None, epochs, where, data)
        running = _Fit(model, where, start)
        _this_thread.fit = running
        try:
            history = stock(model, *args, **kwargs)
        except BaseException as error:
            failure = flushing.name_of_failure(error)
            how = records.FAILED if failure else records.FINISHED
            attempts.end_fit(where, records.End(how, failure))
            # With several steps a call, `Diverged` is raised in the graph, which only quotes it.
            is_quoted = isinstance(error, tf.errors.OpError) and "Diverged: " in error.message
            if running.callbacks is not None and (is_quoted or isinstance(error, ledger.Diverged)):
                _end_unfinished(running)
            raise
        finally:
            _this_thread.fit = outer
            data.clear()  # a position can outlive the call
    _stop_if_diverged(model)
    return history


def _end_unfinished(running: _Fit) -> None:
    """Lets the callbacks close their logs. `BackupAndRestore` would delete its backup."""
    callbacks = running.callbacks
    running.callbacks = None
    everyone = callbacks.callbacks
    callbacks.callbacks = [callback for callback in everyone if not _is_backup(callback)]
    try:
        callbacks.on_train_end()
    finally:
        callbacks.callbacks = everyone


def _is_backup(callback: object) -> bool:
    return any(kind.__name__ == "BackupAndRestore" for kind in type(callback).__mro__)


def train_on_batch(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    late_options.refresh(model, "train_function")
    result = stock(model, *args, **kwargs)
    if options.current().bad_update == "stop":
        ledger.collect()  # the call has already waited for the device, to return its loss
        _stop_if_diverged(model)
    ledger.call_on_finding()
    return result


def _stop_if_diverged(model: Any) -> None:
    for attribute in list(vars(model).values()):  # a GAN has optimizers of its own
        watcher.stop_if_diverged(attribute)


def running_epoch() -> int | None:
    return (_this_thread.fit.position.epoch or None) if _this_thread.fit else None


def _fit_of(callbacks: Any) -> _Fit | None:
    """A callback may well have a list of callbacks of its own."""
    running = _this_thread.fit
    return running if running and running.callbacks is callbacks else None


def begin_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, *a: Any, **k: Any) -> None:
    running = _this_thread.fit
    if running and running.callbacks in (None, callbacks):
        running.callbacks = callbacks
        running.position = running.position._replace(epoch=int(epoch) + 1)
        if options.current().bad_update != "apply":
            running.logs = EpochLogs(running.progress)
    stock(callbacks, epoch, *a, **k)


def begin_batch(stock: Callable[..., None], callbacks: Any, batch: int, *a: Any, **k: Any) -> None:
    running = _fit_of(callbacks)
    stock(callbacks, batch, *a, **k)
    if running:
        running.progress.tallies = ()
        running.progress.move_to(running.position._replace(batch=batch + 1))


def end_batch(stock: Callable[..., None], callbacks: Any, batch: int, logs: Logs = None) -> None:
    running = _fit_of(callbacks)
    if running and running.logs:
        running.logs.end_batch(stock, callbacks, batch, logs)
    else:
        stock(callbacks, batch, logs)


def end_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, logs: Logs = None) -> None:
    running = _fit_of(callbacks)
    if running:
        ledger.collect()
        _stop_if_diverged(running.model)  # or a backup would take this epoch for done
    if running and running.logs:
        with warn_on_error("left a skipped batch in this epoch's logs"):
            running.logs.correct(logs or {})
    stock(callbacks, epoch, logs)


def end(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    ledger.collect()  # the last readings, while a callback's writer is still open
    running = _fit_of(callbacks)
    if running:
        _stop_if_diverged(running.model)
        running.callbacks = None
        attempts.end_fit(running.progress, records.End())
    stock(callbacks, *args, **kwargs)
