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

from .context import attached, eagerly, is_gradient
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


@contextlib.contextmanager
def inside(graph: Graph) -> Iterator[None]:
    """Builds in an enclosing graph. 2.10 makes any graph's new inputs in the default one."""
    with ops.Graph.as_default(graph), graph.control_dependencies(None):
        yield


def call_time_input(
    key: Hashable, supply: Callable[[], Tensor], spec: tf.TensorSpec, is_variable: bool = False
) -> Tensor:
    """A further input of the function being traced: a tensor like `spec`, or a variable's handle.

    Each call gets it from `supply()`, also a call that is itself being traced.
    """
    *_, graph = enclosing_graphs()
    own = tf.TensorSpec([], tf.resource) if is_variable else spec
    with inside(graph):
        if is_gradient(graph):  # which a tape calls without such inputs
            with tf.init_scope():
                fixed = supply()
            placeholder = graph.capture(fixed)
        else:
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
        graph.__class__ = _with_actions(graph.__class__)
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
    """Runs `action` when the trace of `graph` has ended. It can add ops, but not inputs."""
    if action not in attached(graph, "endings"):
        graph._safesummary_exits = graph._scope_exit_callbacks
        graph.__class__ = _with_endings(graph.__class__)
        attached(graph, "endings").append(action)


@functools.lru_cache(maxsize=None)
def _with_endings(base: Any) -> type:
    """A graph has no list of exit callbacks once its outermost `as_default()` ends.

    Such a callback itself could run sooner, since each replica enters the graph again. TensorFlow
    would then order the new ops after all others.
    """

    def restore(graph: Graph, callbacks: list[Any] | None) -> None:
        try:
            while callbacks is None and attached(graph, "endings"):
                attached(graph, "endings").pop(0)()
        finally:
            graph._safesummary_exits = callbacks

    if hasattr(base, "_scope_exit_callbacks"):
        return base
    exits = property(lambda graph: graph._safesummary_exits, restore)
    return type(base.__name__, (base,), {"_scope_exit_callbacks": exits})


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


def checks(graph: Graph, since: int) -> set[tuple[int, Op]]:
    """The ops after a `position` whose job is to raise, with their positions."""
    return {(op._id, op) for op in graph.get_operations() if op._id > since and _raises(op)}


def _raises(op: Op) -> bool:
    if op.type not in ("If", "While", "StatefulPartitionedCall"):
        return op.type in ("Assert", "CheckNumerics", "CheckNumericsV2", "IteratorGetNext")
    names = (value.func.name for value in op.node_def.attr.values())
    bodies = (getattr(op.graph._get_function(name), "graph", None) for name in names if name)
    return any(_raises(inner) for body in bodies if body for inner in body.get_operations())


def run_after(op: Op, earlier: list[Op]) -> None:
    op._add_control_inputs(earlier)


def must_run(op: Op) -> None:
    # Through a no-op, because TensorFlow may yet list `op` itself, and refuses a duplicate.
    with tf.control_dependencies([op]):
        done = tf.no_op()
    op.graph.control_outputs.append(done)
    # Where a call is wrapped, as for forward differentiation, only its results are kept.
    for result in () if op.graph.is_control_flow_graph else op.graph.outputs:
        if result.op.type == "Identity" and not result.consumers():
            run_after(result.op, [done])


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
        if not graph.internal_captures:  # it takes all inputs before the first for arguments
            with tf.init_scope():
                unused = tf.constant(False)
            graph._capture_helper(unused, "safesummary")
    else:
        captures = graph._function_captures
        tracetype = captures._by_ref_tracetype[key]
        captures.add_or_replace(key, closure, placeholder, tracetype, is_by_ref=True)
    return placeholder
