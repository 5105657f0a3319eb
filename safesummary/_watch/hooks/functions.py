"""Around the end of a function's trace, and around the end of its life."""

from __future__ import annotations

from typing import Any, Callable

from ..._tf import v1
from ..._tf.types import Graph
from ..guarding import is_wanted
from ..step.traced import updates as traced
from . import late_options


def end_trace(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    if is_wanted():
        late_options.note_trace(v1.get_default_graph())
        traced.end_step(v1.get_default_graph())


def skip_dismantling(stock: Callable[[Graph], None], graph: Graph) -> None:
    """Leaves a dropped function's graph to the garbage collector: a late alarm may replay it."""
