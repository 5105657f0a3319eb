"""Gives a `tf.function` a further trace, where what we add to it must differ.

TensorFlow keys a function's traces by the XLA context around the call, if that context asks for it.
Both functions here wrap its search for that context, and answer with one that does.
"""

from __future__ import annotations

from typing import Any, Callable

from ..control_flow import in_vectorized_map


class _OwnTrace:
    def RequiresUniqueFunctionRetracing(self) -> bool:
        return True


_FOR_XLA = _OwnTrace()
_FOR_VECTORIZING = _OwnTrace()
_FOR_VECTORIZING_IN_XLA = _OwnTrace()


def retrace_for_xla(enclosing_xla_context: Callable[[], Any]) -> Any:
    """Under XLA, summaries are built otherwise."""
    found = enclosing_xla_context()
    if found is None or found.RequiresUniqueFunctionRetracing():
        return found
    return _FOR_XLA


def retrace_for_vectorizing(enclosing_xla_context: Callable[[], Any]) -> Any:
    """`vectorized_map` cannot widen the check that watch adds to a function of gradients."""
    found = enclosing_xla_context()
    if not in_vectorized_map():
        return found
    return _FOR_VECTORIZING if found is None else _FOR_VECTORIZING_IN_XLA
