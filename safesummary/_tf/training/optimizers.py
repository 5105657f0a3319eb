"""The private state of the optimizers of Keras 3, Keras 2 and TensorFlow 1."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from tensorflow.compat import v2 as tf

from ..types import Tensor
from . import variables

Optimizer = Any
Weight = variables.Variable

_SETTINGS = (
    *("epsilon", "momentum", "rho", "beta_1", "beta_2", "beta1", "beta2", "weight_decay"),
    *("initial_accumulator_value", "clipnorm", "global_clipnorm", "clipvalue"),
)
_SQUARING = ("adam", "nadam", "rmsprop", "adagrad", "adadelta", "adafactor", "ftrl", "lamb")


class Limit(NamedTuple):
    """The largest norm that has a finite square: of each gradient, or of all if it `is_global`."""

    norm: float
    is_global: bool


def limit(optimizer: Optimizer, dtypes: Sequence[tf.DType]) -> Limit | None:
    """None if it copes with any finite gradient. Healthy ones can pass the limit of float16."""
    known = settings(optimizer)
    kinds = [kind.__name__.lower() for kind in type(innermost(optimizer)).__mro__]
    squares = any(kind.startswith(_SQUARING) and not kind.startswith("adamax") for kind in kinds)
    is_global = "global_clipnorm" in known
    if "clipvalue" in known or not (squares or is_global or "clipnorm" in known):
        return None
    widest = tf.float64 if tf.float64 in dtypes else tf.float32
    return Limit(float(widest.max) ** 0.5, is_global)


def weights_of(optimizer: Optimizer) -> list[Weight]:
    """What a Keras 3 optimizer updates when it is given gradients alone."""
    return optimizer._trainable_variables


def iterations(optimizer: Optimizer) -> Weight | None:
    """Keras' count of updates. Not the public property, which may create the variable."""
    inner = innermost(optimizer)
    return getattr(inner, "_iterations", vars(inner).get("iterations"))  # so named until Keras 3.4


def dynamic_scale(optimizer: Optimizer) -> Tensor | None:
    """The loss scale, if this optimizer lowers it and skips the update on overflow."""
    if hasattr(optimizer, "dynamic_scale"):
        return tf.convert_to_tensor(optimizer.dynamic_scale)
    if hasattr(optimizer, "inner_optimizer") and getattr(optimizer, "dynamic", False):
        return optimizer.loss_scale
    if hasattr(optimizer, "_doing_dynamic_loss_scaling"):
        return optimizer._loss_scale() if optimizer._doing_dynamic_loss_scaling() else None
    return None


def gradient_scale(optimizer: Optimizer, dynamic: Tensor | None) -> Tensor | float:
    """The factor that is still in the gradients. Only Keras 3 removes it inside the update."""
    if hasattr(optimizer, "dynamic_scale"):
        return dynamic
    return getattr(optimizer, "loss_scale_factor", None) or 1.0


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that a loss-scaling one wraps."""
    inner = getattr(optimizer, "inner_optimizer", None) or vars(optimizer).get("_optimizer")
    return optimizer if inner is None else innermost(inner)


def schedule(optimizer: Optimizer) -> Any:
    """The learning rate as it was given: a number, a variable, a tensor or a schedule."""
    own = {**vars(innermost(optimizer)).get("_hyper", {}), **vars(innermost(optimizer))}
    if "_inner_optimizers" in own:  # Keras' MultiOptimizer has a rate of 0 that nothing uses
        return None
    return next(
        (own[key] for key in ("_learning_rate", "learning_rate", "_lr") if key in own), None
    )


def learning_rate(optimizer: Optimizer) -> Tensor | float | None:
    """That of the next update. A plain function is not called, since it may count its calls."""
    rate = schedule(optimizer)
    step = iterations(optimizer)
    if not callable(rate):
        return variables.unwrapped(rate)
    if not any(base.__name__ == "LearningRateSchedule" for base in type(rate).__mro__):
        return None
    with tf.summary.record_if(False):  # a schedule may log its value
        return rate(tf.zeros([], tf.int64) if step is None else step)


def settings(optimizer: Optimizer) -> dict[str, float]:
    """The numbers that it was made with, of those that can spoil an update."""
    inner = innermost(optimizer)
    own = {**vars(inner).get("_hyper", {}), **vars(inner)}
    found = {name: own.get(name, own.get(f"_{name}")) for name in _SETTINGS}
    numbers = {name: value for name, value in found.items() if isinstance(value, (int, float))}
    return {name: value for name, value in numbers.items() if value or name == "epsilon"}
