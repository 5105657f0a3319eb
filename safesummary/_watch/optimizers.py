"""Steps in before each optimizer's update, whichever family it belongs to."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence, Union

from .. import _tf
from .._core.guard import Fault
from .._tf import devices, graphs, optimizers, tf
from .._tf.optimizers import Optimizer, Weight
from .._tf.types import Tensor
from . import by_hand, provenance
from .check import LARGE_TABLE, Update
from .eager import EagerUpdate
from .functions import TracedUpdate, building, is_wanted
from .sessions import SessionUpdate, unwatched

Gradient = Any
"""A tensor, `IndexedSlices`, or None."""
Watched = Union[EagerUpdate, TracedUpdate, SessionUpdate]
"""Each is made before the update, and then has `apply`, `finish` and `end` called in turn."""


_updating: set[tuple[int, int]] = set()
"""Who is inside an optimizer, so that one which wraps another counts once."""


def apply(
    stock: Callable[..., Any],
    optimizer: Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Weight] | None = None,
) -> Any:
    """Keras 3."""
    if trainable_variables is None and not optimizer.built:  # stock will say what is wrong
        return stock(optimizer, grads, None)
    weights = None if trainable_variables is None else list(trainable_variables)
    known = optimizers.weights_of(optimizer) if weights is None else weights
    return _update(optimizer, list(grads), known, None, lambda new: stock(optimizer, new, weights))


def apply_gradients(
    stock: Callable[..., Any], optimizer: Optimizer, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    """Keras 2 and TensorFlow 1. Only the latter's next argument is a global step."""
    pairs = list(grads_and_vars)
    weights = [weight for _, weight in pairs]
    step = kwargs.get("global_step", args[0] if args else None)

    def proceed(gradients: list[Gradient]) -> Any:
        return stock(optimizer, list(zip(gradients, weights)), *args, **kwargs)

    done = step if hasattr(step, "dtype") else None
    return _update(optimizer, [gradient for gradient, _ in pairs], weights, done, proceed)


def _update(
    optimizer: Optimizer,
    gradients: list[Gradient],
    weights: list[Weight],
    done: Weight | None,
    proceed: Callable[[list[Gradient]], Any],
) -> Any:
    # A strategy runs the wrapped optimizer on other threads than the one that wraps it.
    has_strategy = tf.distribute.has_strategy()
    owner = id(tf.distribute.get_strategy()) if has_strategy else threading.get_ident()
    caller = owner, _tf.replica_id()
    if caller in _updating or not is_wanted():
        return proceed(gradients)
    watched, by_hand.seen.update = None, True
    with building(unwatched()):
        watched = _watch(optimizer, gradients, weights, done)
        if watched and watched.gate is not None:
            with tf.control_dependencies([watched.gate]):
                gradients = [_again(gradient) for gradient in gradients]
    _updating.add(caller)
    try:
        with provenance.span(provenance.UPDATE, None):
            if watched is None:
                return proceed(gradients)
            result = watched.apply(lambda: proceed(gradients))
            with building("left this update out of the log"):
                watched.finish()
    finally:
        _updating.discard(caller)
    watched.end()
    return result


def _watch(
    optimizer: Optimizer, gradients: list[Gradient], weights: list[Weight], done: Weight | None
) -> Watched | None:
    strategy = type(tf.distribute.get_strategy()).__name__
    if "ParameterServer" in strategy and not _tf.in_session_graph():
        raise Fault("watch", f"{strategy} runs its steps elsewhere", unwatched(), None)
    pairs = [(gradient, w) for gradient, w in zip(gradients, weights) if gradient is not None]
    if not pairs:
        return None
    dense = [tf.convert_to_tensor(provenance.dense(gradient)) for gradient, _ in pairs]
    scale = optimizers.dynamic_scale(optimizer)
    update = Update(
        weights=[weight for _, weight in pairs],
        gradients=dense if tf.executing_eagerly() else graphs.local(dense),
        rows=[_rows(*pair) for pair in pairs],
        rate=optimizers.learning_rate(optimizer),
        done=optimizers.iterations(optimizer) if done is None else done,
        scale=scale,
        gradient_scale=optimizers.gradient_scale(optimizer, scale),
    )
    if tf.executing_eagerly():
        return EagerUpdate(update, optimizer)
    return (SessionUpdate if _tf.in_session_graph() else TracedUpdate)(update, optimizer)


def _rows(gradient: Gradient, weight: Weight) -> Tensor | None:
    is_large = (tf.TensorShape(weight.shape).num_elements() or 0) > LARGE_TABLE
    return gradient.indices if isinstance(gradient, tf.IndexedSlices) and is_large else None


def _again(gradient: Gradient) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_again(gradient.values), gradient.indices, gradient.dense_shape)
    if not isinstance(gradient, tf.Tensor):
        return gradient
    with devices.beside(gradient):
        return tf.identity(gradient)
