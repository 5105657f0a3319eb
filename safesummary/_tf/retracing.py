"""Gives a `tf.function` a further trace, where what we add to it must differ."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any, Iterator

from tensorflow.compat import v2 as tf

from .op_order import bodies
from .types import Graph


class _OneTraceForXla:
    def RequiresUniqueFunctionRetracing(self) -> bool:
        return True


_ONE_TRACE_FOR_XLA = _OneTraceForXla()
_threads_without_our_part: list[int] = []


def retrace_for_xla(enclosing_xla_context: Any) -> Any:
    """Under XLA, summaries are built otherwise."""
    found = enclosing_xla_context()
    if found is None or found.RequiresUniqueFunctionRetracing():
        return found
    return _ONE_TRACE_FOR_XLA


@contextlib.contextmanager
def without_our_part() -> Iterator[None]:
    """Functions that are called in here have a trace of their own, to which we add no carrier."""
    _extend_the_key_of_traces()
    _threads_without_our_part.append(threading.get_ident())
    try:
        yield
    finally:
        _threads_without_our_part.remove(threading.get_ident())


def is_without_our_part() -> bool:
    threads = _threads_without_our_part  # a strategy traces its replicas on threads of their own
    return bool(threads) and (threading.get_ident() in threads or tf.distribute.has_strategy())


def is_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def only_feeds_a_compiled_call(graph: Graph) -> bool:
    """Whether `graph` has done no more than take a batch when that call fails to compile."""

    def effects(graph: Graph) -> Iterator[str]:
        for op in graph.get_operations():
            attributes = op.node_def.attr
            if "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b:
                yield "compiled"
            elif op.type.endswith(("PartitionedCall", "If")):
                yield from (effect for body in bodies(op) for effect in effects(body))
            elif op._is_stateful and not op.type.startswith(("IteratorGetNext", "ReadVariable")):
                yield op.type

    return list(effects(graph)) == ["compiled"]


@functools.lru_cache(maxsize=None)
def _extend_the_key_of_traces() -> None:
    """This is patched only once it is needed, because every call of every function runs it."""
    module: Any = sys.modules.get("tensorflow.python.eager.polymorphic_function.function_context")
    module = module or sys.modules["tensorflow.python.eager.function_context"]  # before 2.11
    stock = module.make_function_context

    def make_function_context(*args: object, **kwargs: object) -> object:
        key = stock(*args, **kwargs)
        return key._replace(context=(key.context, "without")) if is_without_our_part() else key

    module.make_function_context = make_function_context
