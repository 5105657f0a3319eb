"""Runs a `tf.function` without our part, if that part alone keeps it from tracing or compiling."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from .. import _tf
from .._core import ledger, options, signals
from .._core.guard import explain, swallowed
from .._live.traced import function
from .._tf import retracing, tf

_TRACING_ERRORS = (
    AssertionError,
    AttributeError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
)
_COMPILING_ERRORS = ("tf2xla conversion failed", "when trying to compile", "XLA compilation")

_left_alone: weakref.WeakSet[Any] = weakref.WeakSet()


def call(stock: Callable[..., Any], traced: Any, *args: Any, **kwargs: Any) -> Any:
    if _left_alone and traced in _left_alone:
        with _tf.without_our_part():
            return stock(traced, *args, **kwargs)
    if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
        return stock(traced, *args, **kwargs)
    added_before, function.activity.called = function.Activity.added, None
    try:
        return stock(traced, *args, **kwargs)
    except Exception as error:
        failure, cost = error, _cost_of_retrying(error, traced, added_before)
        if cost is None:
            raise
    was_tracing = function.activity.called is None
    try:
        with _tf.without_our_part():
            result = stock(traced, *args, **kwargs)
    except _TRACING_ERRORS:
        if was_tracing:  # the fault is the program's, and the first trace showed it best
            raise failure from None
        raise
    _left_alone.add(traced)
    swallowed.append(("retry", True, explain(failure)))
    ledger.say(
        f"the function '{traced.__name__}' could not be {'traced' if was_tracing else 'compiled'} "
        f"with what we add to it ({explain(failure)}), and now runs without that: `watch` does not "
        f"see it, and its summaries are written only outside XLA.{cost}"
    )
    return result


def _cost_of_retrying(error: Exception, traced: Any, added_before: int) -> str | None:
    """What to tell the user that it costs. None if we had no part in it, or it has run."""
    called = function.activity.called
    if options.current().strict or signals.raised_by_handler(error):
        return None
    if called is None:
        is_candidate = type(error).__module__.startswith(("builtins", "tensorflow"))
        is_candidate &= isinstance(error, _TRACING_ERRORS)
        return "" if is_candidate and function.Activity.added != added_before else None
    if not isinstance(error, tf.errors.OpError) or not any(
        words in error.message for words in _COMPILING_ERRORS
    ):
        return None
    if retracing.is_compiled(traced):
        return ""
    graph = called()
    if graph is not None and retracing.only_feeds_a_compiled_call(graph):
        return " The batch that it had already taken was not trained on."
    return None
