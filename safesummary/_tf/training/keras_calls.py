"""What Keras keeps private about a call of `fit` or `evaluate`."""

from __future__ import annotations

from typing import Any, Mapping


def steps_per_call(model: Any) -> int:
    steps = getattr(model, "steps_per_execution", 1)
    steps = getattr(model, "_steps_per_execution", steps)  # Keras 2's variable
    return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)


def is_validation(keywords: Mapping[str, object]) -> bool:
    """Whether `evaluate` has been given these by `fit`."""
    return bool(keywords.get("_use_cached_eval_dataset"))
