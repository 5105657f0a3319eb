"""Where the current call is being made: eagerly, in which kind of graph, on which replica."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import traceback
from typing import Any, ContextManager, Iterator, TypeVar

from tensorflow.compat import v2 as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops, control_flow_util

from .types import Graph

T = TypeVar("T")

eagerly = context.eager_mode


def state_of(graph: Graph, kind: type[T]) -> T:
    """The one instance of `kind` that lives as long as `graph`. It is not shared or exported."""
    if not hasattr(graph, "_safesummary_states"):
        graph._safesummary_states = {}
    states = graph._safesummary_states
    if kind not in states:
        states[kind] = kind()
    return states[kind]


def in_session_graph() -> bool:
    return not ops.executing_eagerly_outside_functions()


def in_function() -> bool:
    return ops.get_default_graph().building_function


def in_xla() -> bool:
    if tf.executing_eagerly():
        return False
    graph = ops.get_default_graph()
    return control_flow_util.GraphOrParentsInXlaContext(graph) or _in_compiled_gradient(graph)


def _in_compiled_gradient(graph: Graph) -> bool:
    """A graph traces the gradient of a compiled function outside XLA's context."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    if not is_gradient(graph):
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_construct_forward_backward":
            wanted = frame.f_locals["self"]._attrs.get("_XlaMustCompile")
            return bool(getattr(wanted, "b", wanted))
    return False


def is_gradient(graph: Graph) -> bool:
    """Whether `graph` is the backward pass that TensorFlow makes for a `tf.function`."""
    return getattr(graph, "name", "").startswith("__backward_")


def called_from_xla() -> bool:
    """Unlike `in_xla()`, false in a graph that is merely calling a compiled function."""
    return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph().outer_graph)


@contextlib.contextmanager
def compiled() -> Iterator[None]:
    """Makes `in_xla()` hold. TensorFlow may have left that context by the end of a trace."""
    if in_xla():
        yield
        return
    xla = control_flow_ops.XLAControlFlowContext()
    xla.Enter()
    try:
        yield
    finally:
        xla.Exit()


def building_for_export() -> bool:
    save_context = sys.modules.get("tensorflow.python.saved_model.save_context")  # not in 1.15
    return save_context is not None and save_context.in_save_context()


def as_for_export() -> ContextManager[None]:
    """A function that is traced in here has a trace of its own, as when it is saved."""
    if building_for_export():
        return contextlib.nullcontext()
    save_context = sys.modules["tensorflow.python.saved_model.save_context"]
    return save_context.save_context(tf.saved_model.SaveOptions())


def on_tpu() -> bool:
    """TPUs carry summaries out of XLA in their own way, with which we must not interfere."""
    return not tf.executing_eagerly() and "TPU" in type(tf.distribute.get_strategy()).__name__


def replica_id() -> int:
    """The replica that this code is run or traced for; 0 outside `strategy.run`."""
    replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    if replica is None:
        return 0
    number = replica._replica_id_in_sync_group
    return int((tf.get_static_value(number) if tf.is_tensor(number) else number) or 0)


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Hides ops from `enable_check_numerics()`, which would raise on the values we count."""
    thread = context.context()._thread_local_data
    callbacks = getattr(thread, "op_callbacks", None)
    if not callbacks:
        yield
        return
    thread.op_callbacks = []
    try:
        yield
    finally:
        thread.op_callbacks = callbacks


def keep_runtime() -> None:
    """For a forked child: at exit TensorFlow would wait for threads that only its parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context.context_safe()))


def without_autograph(function: T) -> T:
    """Keeps AutoGraph from rewriting `function`, and so everything that it calls."""
    target: Any = function
    target.autograph_info__ = None
    return function


def is_end_of_replica(error: BaseException) -> bool:
    """With this error a strategy ends the replicas that wait for one which has failed."""
    return type(error).__name__ == "_RequestedStop"
