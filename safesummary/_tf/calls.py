"""Ways between a traced function and Python: before each call, and from the running graph."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

from tensorflow.compat import v2 as tf
from tensorflow.python.eager import tape
from tensorflow.python.framework import cpp_shape_inference_pb2, func_graph, ops
from tensorflow.python.ops import resource_variable_ops

from .context import attached, eagerly
from .types import DType, Graph, Op, Tensor


def enclosing_graphs() -> Iterator[Graph]:
    """The graph being built, and those around it up to that of its `tf.function`."""
    graph = ops.get_default_graph()
    yield graph
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
        yield graph


def function_graph() -> Graph | None:
    """The graph of the `tf.function` being traced, if there is one."""
    *_, graph = enclosing_graphs()
    return graph if isinstance(graph, func_graph.FuncGraph) and not tf.executing_eagerly() else None


def call_time_input(
    key: Hashable, supply: Callable[[], Tensor], spec: tf.TensorSpec, is_variable: bool = False
) -> Tensor:
    """A further input of the function being traced: a tensor like `spec`, or a variable's handle.

    Each call gets it from `supply()`, also a call that is itself being traced.
    """
    *_, graph = enclosing_graphs()
    own = tf.TensorSpec([], tf.resource) if is_variable else spec
    with graph.control_dependencies(None):
        placeholder = _defer(graph, key, lambda: [supply()], own)
    if is_variable:  # the gradient of a loop asks what each variable holds
        held = cpp_shape_inference_pb2.CppShapeInferenceResult.HandleData(is_set=True)
        held.shape_and_type.add(shape=spec.shape.as_proto(), dtype=spec.dtype.as_datatype_enum)
        resource_variable_ops._set_handle_shapes_and_types(placeholder, held, graph_mode=True)
    return placeholder


def at_call_time(key: Hashable, supply: Callable[[], Tensor], dtype: DType) -> Tensor:
    """The scalar that `supply()` gives before each call of the outermost function."""
    if tf.executing_eagerly():
        return supply()
    spec = tf.TensorSpec([], dtype)
    return call_time_input(key, lambda: at_call_time(key, supply, dtype), spec)


def on_every_call(action: Callable[[], None]) -> None:
    """Runs `action` before each call of the outermost function. It adds nothing to the graph."""
    graph = function_graph()
    if graph is not None and action not in attached(graph, "actions"):
        graph.__class__ = _with_actions(type(graph))
        attached(graph, "actions").append(action)


@functools.lru_cache(maxsize=None)
def _with_actions(base: Any) -> type:
    """A function evaluates its graph's deferred captures at each call. This one gives no input.

    It is not registered as a capture, because exporting would count it as one.
    """

    def captures(graph: Graph) -> list[Callable[[], list[Tensor]]]:
        actions = attached(graph, "actions")

        def before_call() -> list[Tensor]:
            for action in actions:
                action() if tf.executing_eagerly() else on_every_call(action)
            return []

        return [before_call, *base.deferred_external_captures.fget(graph)]

    if hasattr(base, "has_actions"):
        return base
    members = {"deferred_external_captures": property(captures), "has_actions": True}
    return type(base.__name__, (base,), members)


def when_traced(graph: Graph, action: Callable[[], None]) -> None:
    """Runs `action` when `graph` stops being the default one. It can add ops, but not inputs."""
    graph._add_scope_exit_callback(action)


@contextlib.contextmanager
def apart(graph: Graph) -> Iterator[None]:
    """Builds ops outside the user's scopes and unseen by gradient tapes."""
    recorder = sys.modules.get("tensorflow.python.eager.record", tape)  # it moved in 2.13
    with graph.name_scope(None), graph.name_scope("safesummary"), recorder.stop_recording():
        yield


def position() -> int:
    """A number between those of the ops that were made so far and those still to come."""
    return tf.no_op()._id


def stateful_users(tensors: Iterable[Tensor], since: int) -> set[tuple[int, Op]]:
    """The stateful ops after a `position` that take one of `tensors`, with their positions."""
    users = (op for tensor in tensors for op in tensor.consumers())
    return {(op._id, op) for op in users if op._is_stateful and op._id > since}


def run_after(op: Op, earlier: list[Op]) -> None:
    op._add_control_inputs(earlier)


def must_run(op: Op) -> None:
    # Through a no-op, because TensorFlow may yet list `op` itself, and refuses a duplicate.
    with tf.control_dependencies([op]):
        op.graph.control_outputs.append(tf.no_op())


def in_python(action: Callable[..., None], tensors: Sequence[Tensor]) -> Op:
    """An op that runs `action` in this process, on the NumPy values of `tensors`."""

    def run(*values: object) -> bool:
        with eagerly():
            action(*values)
        return True

    with tf.init_scope(), tf.device(None), tf.device("cpu:0"):
        this_process = tf.constant(0).device
    with tf.device(this_process):
        return tf.numpy_function(run, tensors, tf.bool).op


def _defer(
    graph: Graph, key: Hashable, closure: Callable[[], list[Tensor]], spec: tf.TensorSpec
) -> Tensor:
    """TensorFlow would wrap `closure` in checks that cost more than a small histogram."""
    placeholder = graph.capture_call_time_value(closure, spec, key)
    closure.output_spec = spec  # type: ignore[attr-defined]
    if hasattr(graph, "_deferred_captures"):  # before 2.13
        graph._deferred_captures[key] = closure, placeholder
    else:
        captures = graph._function_captures
        tracetype = captures._by_ref_tracetype[key]
        captures.add_or_replace(key, closure, placeholder, tracetype, is_by_ref=True)
    return placeholder
