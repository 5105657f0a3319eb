"""Around each optimizer's update, whichever family it belongs to."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence, Union

from ... import _tf
from ..._tf import devices, tf, v1
from ..._tf.training import optimizers
from ..._tf.training.optimizers import Optimizer, Weight
from ..guarding import building, cannot_watch, is_wanted, unwatched
from ..replay import origins
from ..step import by_hand, update
from ..step.differentiations import Differentiations
from ..step.eager import step as eager
from ..step.eager.updates import EagerUpdate
from ..step.session.updates import SessionUpdate
from ..step.traced.updates import TracedUpdate
from ..step.update import Gradient

Watched = Union[EagerUpdate, TracedUpdate, SessionUpdate]
"""One update under watch. It is made before the optimizer runs, and has these parts:

    gate       None, or what the optimizer's ops must wait for
    apply      is given the optimizer's own work, and may leave it out
    finish     reads the weights, undoes a skipped update and hands over the record
    end        may raise `Diverged`
"""


_updating: set[tuple[int, int]] = set()
"""The threads and replicas that are inside an optimizer, so that a wrapped one counts once."""


def apply(
    stock: Callable[..., Any],
    optimizer: Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Weight] | None = None,
) -> Any:
    """Around the update of Keras 3."""
    if trainable_variables is None and not optimizer.built:  # stock will say what is wrong
        return stock(optimizer, grads, None)
    weights = None if trainable_variables is None else list(trainable_variables)
    known = optimizers.weights_of(optimizer) if weights is None else weights
    return _update(optimizer, list(grads), known, None, lambda new: stock(optimizer, new, weights))


def apply_gradients(
    stock: Callable[..., Any], optimizer: Optimizer, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around the update of Keras 2, and that of TensorFlow 1, which may take a global step."""
    pairs = list(grads_and_vars)
    weights = [weight for _, weight in pairs]
    step = kwargs.get("global_step", args[0] if args else None)

    def proceed(gradients: list[Gradient]) -> Any:
        return stock(optimizer, list(zip(gradients, weights)), *args, **kwargs)

    global_step = step if hasattr(step, "dtype") else None
    return _update(optimizer, [gradient for gradient, _ in pairs], weights, global_step, proceed)


def scale_loss(stock: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """This step's gradients must reach their optimizer if they overflow, to lower the scale."""
    is_eager = tf.executing_eagerly()
    step = eager.current() if is_eager else Differentiations.of(v1.get_default_graph())
    step.is_scaled |= getattr(optimizer, "dynamic", True)
    return stock(optimizer, *args, **kwargs)


def _update(
    optimizer: Optimizer,
    gradients: list[Gradient],
    weights: list[Weight],
    global_step: Weight | None,
    proceed: Callable[[list[Gradient]], Any],
) -> Any:
    # A strategy runs the wrapped optimizer on other threads than the one that wraps it.
    has_strategy = tf.distribute.has_strategy()
    owner = id(tf.distribute.get_strategy()) if has_strategy else threading.get_ident()
    caller = owner, _tf.replica_id()
    if caller in _updating or not is_wanted():
        return proceed(gradients)
    watched = None
    by_hand.seen.update = True
    with building(unwatched()):
        watched = _watch(optimizer, gradients, weights, global_step)
        if watched and watched.gate is not None:
            with tf.control_dependencies([watched.gate]):
                gradients = [_gated_copy(gradient) for gradient in gradients]
    _updating.add(caller)
    try:
        with origins.span(origins.UPDATE):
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
    optimizer: Optimizer,
    gradients: list[Gradient],
    weights: list[Weight],
    global_step: Weight | None,
) -> Watched | None:
    strategy = type(tf.distribute.get_strategy()).__name__
    if "ParameterServer" in strategy and not _tf.in_session_graph():
        raise cannot_watch(f"{strategy} runs its steps elsewhere")
    pairs = [(gradient, w) for gradient, w in zip(gradients, weights) if gradient is not None]
    if not pairs:
        return None
    found = update.of_optimizer(optimizer, pairs, global_step)
    if tf.executing_eagerly():
        return EagerUpdate(found, optimizer)
    if _tf.in_session_graph():
        return SessionUpdate(found, optimizer)
    return TracedUpdate(found, optimizer)


def _gated_copy(gradient: Gradient) -> Gradient:
    """The same gradient from a new op, which takes on the control dependencies in force."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(
            _gated_copy(gradient.values), gradient.indices, gradient.dense_shape
        )
    if isinstance(gradient, tf.Variable):  # as where gradients are accumulated
        gradient = tf.convert_to_tensor(gradient)
    if not isinstance(gradient, tf.Tensor):
        return gradient
    with devices.beside(gradient):
        return tf.identity(gradient)
