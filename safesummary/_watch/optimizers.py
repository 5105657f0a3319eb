"""Steps in before each optimizer's update, whichever family it belongs to."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence

from .. import _tf
from .._core import options
from .._core.guard import Fault
from .._tf import devices, graphs, optimizers, tf
from .._tf.optimizers import Optimizer, Weight
from .._tf.types import Tensor
from . import functions, notes, sessions
from .check import Update

Gradient = Any
"""A tensor, `IndexedSlices`, or None."""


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
    if caller in _updating or not options.current().watch or _tf.building_for_export():
        return proceed(gradients)
    with notes.quietly(sessions.UNWATCHED), _tf.unobserved(), graphs.uncounted():
        gradients = _watch(optimizer, gradients, weights, done)
    _updating.add(caller)
    try:
        result = proceed(gradients)
    finally:
        _updating.discard(caller)
    if tf.executing_eagerly():
        functions.stop_if_diverged(optimizer)
    return result


def _watch(
    optimizer: Optimizer, gradients: list[Gradient], weights: list[Weight], done: Weight | None
) -> list[Gradient]:
    """Returns the same gradients, which now wait for the check."""
    strategy = type(tf.distribute.get_strategy()).__name__
    if "ParameterServer" in strategy and not _tf.in_session_graph():
        raise Fault("watch", f"{strategy} runs its steps elsewhere", sessions.UNWATCHED, None)
    pairs = [(gradient, w) for gradient, w in zip(gradients, weights) if gradient is not None]
    if not pairs:
        return gradients
    with tf.name_scope("watch"):
        dense = [tf.convert_to_tensor(getattr(each, "values", each)) for each, _ in pairs]
        if not tf.executing_eagerly():
            dense = graphs.local(dense)
        scale = optimizers.dynamic_scale(optimizer)
        update = Update(
            names=[optimizers.name_of(weight) for _, weight in pairs],
            gradients=dense,
            loss=notes.loss_behind(dense if tf.executing_eagerly() else _behind(dense)),
            done=optimizers.iterations(optimizer) if done is None else done,
            scale=scale,
            gradient_scale=optimizers.gradient_scale(optimizer, scale),
        )
        if not tf.executing_eagerly() and _tf.in_session_graph():
            gate = sessions.watch(update, optimizer)
        else:
            gate = functions.watch(update, optimizer, optimizers.device_of(pairs[0][1]))
        if tf.executing_eagerly() or _tf.in_xla():
            return gradients
        # An update that ran ahead would overwrite a v1 variable before it could be set aside,
        # and would have to copy any other.
        with tf.control_dependencies([gate]):
            return [_again(gradient) for gradient in gradients]


def _behind(tensors: list[Tensor]) -> list[Tensor]:
    return [each for op in graphs.upstream(t.op for t in tensors) for each in op.outputs]


def _again(gradient: Gradient) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_again(gradient.values), gradient.indices, gradient.dense_shape)
    if not isinstance(gradient, tf.Tensor):
        return gradient
    with devices.beside(gradient):
        return tf.identity(gradient)
