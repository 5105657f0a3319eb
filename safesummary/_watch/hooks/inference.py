"""Around Keras' `evaluate` and `predict`, and their forms for one batch."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from ..._core import ledger
from ..._tf import tf
from ..._tf.training import keras_calls
from ..decide.outside_training import EVALUATE, PREDICT, VALIDATION, Occasion
from ..guarding import building, is_wanted
from ..replay.recording import Recording
from ..step.inference import Inference
from . import fit, late_options, layers

_UNWATCHED = "left this step unwatched"


class _Call(NamedTuple):
    model: Any
    inference: Inference
    occasion: Occasion


class _ThisThread(threading.local):
    call: _Call | None = None


_this_thread = _ThisThread()
_by_model: weakref.WeakKeyDictionary[Any, dict[bool, Inference]] = weakref.WeakKeyDictionary()
"""For each model: what watches its predictions under True, and its evaluations under False."""


def evaluate(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    where = VALIDATION if keras_calls.is_validation(kwargs) else EVALUATE
    return _watch(where, model, lambda: stock(model, *args, **kwargs))


def predict(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return _watch(PREDICT, model, lambda: stock(model, *args, **kwargs))


def end(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Around the callbacks at the end of the call, which may swap the weights or close a log."""
    if _this_thread.call:
        _end_call(_this_thread.call)
    stock(callbacks, *args, **kwargs)


def is_running() -> bool:
    return _this_thread.call is not None


def run_step(run: Callable[[], Any], split: Callable[[Any], Sequence[Any]], batch: Any) -> Any:
    """Runs one step of the running call. `split` gives each replica's share of a value."""
    assert _this_thread.call is not None
    inference = _this_thread.call.inference
    if not tf.executing_eagerly():
        result = run()
        with building(_UNWATCHED):
            inference.after_traced_step(split(result), split(batch))
        return result
    recording = Recording(layers.call.__code__)
    with inference.recording(recording):
        result = run()
    with building(_UNWATCHED):
        inference.after_eager_step(split(result), split(batch)[0], recording)
    return result


def _watch(where: str, model: Any, proceed: Callable[[], Any]) -> Any:
    strategy = type(model.distribute_strategy).__name__
    runs_elsewhere = "ParameterServer" in strategy or "TPU" in strategy
    if runs_elsewhere or not (is_wanted() and tf.executing_eagerly()):
        return proceed()
    late_options.refresh(model, "predict_function" if where == PREDICT else "test_function")
    if model not in _by_model:
        _by_model.setdefault(model, {kind: Inference(is_prediction=kind) for kind in (False, True)})
    outer = _this_thread.call
    call = _Call(model, _by_model[model][where == PREDICT], Occasion(where, 0, fit.running_epoch()))
    _this_thread.call = call
    with call.inference.in_a_slot():
        try:
            result = proceed()
        finally:
            _this_thread.call = outer
            _end_call(call)
    ledger.call_on_finding()
    return result


def _end_call(call: _Call) -> None:
    with building("could not tell whether this call was finite"):
        call.inference.end_call(call.occasion, call.model)
