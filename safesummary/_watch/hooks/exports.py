"""Traces a step again where the check that was built into it cannot go.

That check belongs in no export, `vectorized_map` cannot widen it, and XLA needs another kind.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ..._tf import in_xla, private_variables
from ..._tf.context import as_for_export
from ..._tf.control_flow import in_vectorized_map
from ..._tf.training.retracing import retrace_for_vectorizing as retrace_for_vectorizing
from ..guarding import warn_on_error

Concrete = Any


def get_concrete_function(
    stock: Callable[..., Concrete], self: Any, *args: object, **kwargs: object
) -> Concrete:
    concrete = stock(self, *args, **kwargs)
    if any(map(private_variables.is_ours, concrete.variables)):
        concrete._safesummary_source = self
    return concrete


def call(stock: Callable[..., Any], self: Concrete, *args: object, **kwargs: object) -> Any:
    if hasattr(self, "_safesummary_source") and (in_xla() or in_vectorized_map()):
        self = _traced_again(self)
    return stock(self, *args, **kwargs)


def save(stock: Callable[..., Concrete], *args: object) -> Concrete:
    """Around the saving of a signature, or of an attribute of the saved object."""
    return stock(*map(_unwatched, args))


def convert(
    stock: Callable[..., None], converter: object, funcs: Iterable[Concrete], *a: Any, **k: Any
) -> None:
    stock(converter, list(map(_unwatched, funcs)), *a, **k)


def _unwatched(concrete: Concrete) -> Concrete:
    if hasattr(concrete, "_safesummary_source"):
        with warn_on_error("left its check in the exported function"), as_for_export():
            return _traced_again(concrete)
    return concrete


def _traced_again(concrete: Concrete) -> Concrete:
    source = concrete._safesummary_source
    is_fixed = source.input_signature is not None
    args, kwargs = ((), {}) if is_fixed else concrete.structured_input_signature
    return source.get_concrete_function(*args, **kwargs)
