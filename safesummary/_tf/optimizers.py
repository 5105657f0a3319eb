"""The private state of the optimizers of Keras 3, Keras 2 and TensorFlow 1."""

from __future__ import annotations

from typing import Any

from tensorflow.compat import v2 as tf

from .types import Tensor

Optimizer = Any
Weight = Any
"""A variable of TensorFlow or of Keras 3."""


def weights_of(optimizer: Optimizer) -> list[Weight]:
    """What a Keras 3 optimizer updates when it is given gradients alone."""
    return optimizer._trainable_variables


def iterations(optimizer: Optimizer) -> Weight | None:
    """Keras' count of updates. Not the public property, which may create the variable."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return getattr(inner, "_iterations", None)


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


def name_of(weight: Weight) -> str:
    return getattr(weight, "path", None) or weight.name.split(":")[0]


def device_of(weight: Weight) -> str:
    return (weight.value if hasattr(weight, "path") else weight).device
