"""Around `strategy.run`, by which Keras runs each of its steps, with a strategy or without."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ..._core import ledger, options
from ..._tf import tf
from ..guarding import is_wanted, undoing, warn_on_error
from ..replay import origins
from ..step.eager import step as eager
from . import fit, inference


def run(
    stock: Callable[..., Any], extended: Any, fn: Any, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    def proceed() -> Any:
        return stock(extended, fn, args, kwargs)

    if not is_wanted():
        return proceed()
    split = tf.distribute.get_strategy().experimental_local_results
    if inference.is_running() and len(args) == 1:
        return inference.run_step(proceed, split, args[0])
    if tf.executing_eagerly():
        result = _run_eagerly(proceed)
        ledger.call_on_finding()
        return result
    if fit.running_epoch() and len(args) == 1:
        with warn_on_error("cannot name the inputs"):
            origins.note_given_batches(split(args[0]))
    return proceed()


def _run_eagerly(proceed: Callable[[], Any]) -> Any:
    step = eager.current()
    if options.current().bad_update == "apply" or step.is_under_way():
        return proceed()
    with step.bounded():
        result = proceed()
        with undoing():
            step.end_bounded()
    return result
