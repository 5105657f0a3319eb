"""Keeps the check out of concrete functions that were traced to train, and are then exported."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from .._tf import graphs
from .._tf.context import as_for_export
from .notes import quietly

Concrete = Any


def get_concrete_function(
    stock: Callable[..., Concrete], self: Any, *args: object, **kwargs: object
) -> Concrete:
    concrete = stock(self, *args, **kwargs)
    if any(map(graphs.is_ours, concrete.variables)):
        concrete._safesummary_source = self
    return concrete


def save(stock: Callable[..., Concrete], *args: object) -> Concrete:
    """For a signature, or an attribute of the saved object."""
    return stock(*map(_unwatched, args))


def convert(
    stock: Callable[..., None], converter: object, funcs: Iterable[Concrete], *a: Any, **k: Any
) -> None:
    stock(converter, list(map(_unwatched, funcs)), *a, **k)


def _unwatched(concrete: Concrete) -> Concrete:
    if hasattr(concrete, "_safesummary_source"):
        with quietly("left its check in the exported function"), as_for_export():
            source = concrete._safesummary_source
            is_fixed = source.input_signature is not None
            args, kwargs = ((), {}) if is_fixed else concrete.structured_input_signature
            return source.get_concrete_function(*args, **kwargs)
    return concrete
