"""Function calls and control flow that work alike eagerly, in `tf.function` and in Sessions.

For Session graphs everything is built from `Defun`s. Tracing a `tf.function` or a v2 `cond`
starts the eager runtime, which fixes the thread pools and the GPU allocator before the
program's own `ConfigProto` has been seen.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, Sequence

from tensorflow.compat import v2 as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import function, ops
from tensorflow.python.ops import functional_ops, gen_functional_ops

from .context import attached, eagerly, in_session_graph

_TRUE = attr_value_pb2.AttrValue(b=True)


def is_tensor(value: Any) -> bool:
    """For values that are already coerced. `tf.is_tensor` takes 20 µs to say no."""
    return isinstance(value, tf.Tensor)


def constant(value: Hashable, dtype: Any) -> Any:
    """A small tensor on the host. Eagerly, making one costs more than the op that reads it."""
    return _eager_constant(value, dtype) if tf.executing_eagerly() else tf.constant(value, dtype)


@functools.lru_cache(maxsize=8192)
def _eager_constant(value: Hashable, dtype: Any) -> Any:
    with tf.device(None), tf.device("cpu:0"):
        return tf.constant(value, dtype)


def call(
    body: Callable[..., Sequence[Any]],
    *args: Any,
    jit: bool = False,
    inline: bool = True,
    name: str | None = None,
) -> list[Any]:
    """Runs `body(*args)` as a single op.

    `body` is traced once for each combination of the tensors' dtypes and ranks and of the
    other arguments, which must be hashable. It may capture no tensor.
    """
    tensors = [arg for arg in args if is_tensor(arg)]
    signature = tuple(_spec(arg) if is_tensor(arg) else arg for arg in args)
    if not in_session_graph():
        return _concrete(body, signature, jit, inline)(*tensors)
    defined = _defined(body, signature, jit, inline)
    outputs = gen_functional_ops.stateful_partitioned_call(
        tensors, [spec.dtype for spec in defined.output_specs], defined, name=name
    )
    if jit:
        outputs[0].op._set_attr("_XlaMustCompile", _TRUE)
    return _shaped(outputs, defined.output_specs)


def cond(predicate: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`tf.cond` for branches that return a tensor or a list, or `if` where the answer is known."""
    if not is_tensor(predicate) or isinstance(predicate, ops.EagerTensor):
        return then() if predicate else otherwise()
    if not _in_defun():
        return tf.cond(predicate, then, otherwise)

    # The branches of an If op take the same inputs, so each is handed the captures of both.
    first, second = _defun(then, []), _defun(otherwise, [])
    captures = first.captured_inputs + second.captured_inputs
    split = len(first.captured_inputs)

    def branch(inner: Any, own: slice) -> Any:
        def forward(*inputs: Any) -> Any:
            inner.add_to_graph(ops.get_default_graph())
            return function._call(inner.definition.signature, *inputs[own])[0]

        return _defun(forward, [_spec(tensor) for tensor in captures])

    outputs = gen_functional_ops._if(
        predicate,
        captures,
        [spec.dtype for spec in first.output_specs],
        branch(first, slice(split)),
        branch(second, slice(split, None)),
    )
    outputs[0].op._set_attr("_lower_using_switch_merge", _TRUE)
    _shaped(outputs, first.output_specs)
    return outputs if first.returns_list else outputs[0]


def loop(
    start: Any, stop: Any, stride: int, body: Callable[..., list[Any]], state: list[Any]
) -> list[Any]:
    """`for i in range(start, stop, stride): state = body(i, *state)`; iterations may overlap."""

    def more(index: Any, end: Any, *_: Any) -> Any:
        return index < end

    def advance(index: Any, end: Any, *values: Any) -> list[Any]:
        return [index + stride, end, *body(index, *values)]

    inputs = [tf.constant(start, stop.dtype), stop, *state]
    if not _in_defun():
        return list(tf.while_loop(more, advance, inputs, parallel_iterations=8))[2:]
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    step = _defun(advance, specs)
    # TensorFlow hands the body's captures to a wrapper that it names after the condition alone.
    more.__name__ = "while_" + step.name
    outputs = functional_ops.While(inputs, _defun(more, specs), step)
    outputs[0].op._set_attr("_lower_using_switch_merge", _TRUE)
    return _shaped(outputs, specs)[2:]


def in_python(action: Callable[..., None], *args: Any) -> Any:
    """Runs `action` on the values of `args`: now, or from the graph of a `tf.function`."""
    if tf.executing_eagerly():
        return action(*(arg.numpy() if is_tensor(arg) else arg for arg in args))

    def run(*values: Any) -> bool:
        with eagerly():
            action(*values)
        return True

    with tf.init_scope(), tf.device(None), tf.device("cpu:0"):
        this_process = tf.constant(0).device
    with tf.device(this_process):
        return tf.numpy_function(run, args, tf.bool)


def at_call_time(key: Hashable, supply: Callable[[], Any], dtype: Any) -> Any:
    """A scalar that the `tf.function` being traced gets from `supply()` before each call."""
    if tf.executing_eagerly():
        return supply()
    graph = _function_graph()
    captures = graph._function_captures
    if key not in captures.by_ref_internal:
        spec = tf.TensorSpec([], dtype)
        with graph.control_dependencies(None):
            placeholder = graph.capture_call_time_value(supply, spec, key)

        # TensorFlow's own wrapper validates the value on every call, which costs more than a
        # small histogram, and cannot pass it into the branch of a cond.
        def external() -> list[Any]:
            return [at_call_time(key, supply, dtype)]

        external.output_spec = spec  # type: ignore[attr-defined]
        captures.add_or_replace(key, external, placeholder, spec, is_by_ref=True)
    return captures.by_ref_internal[key]


def on_every_call(action: Callable[[], None]) -> None:
    """Runs `action` in Python before each call of the `tf.function` being traced."""
    actions = attached(_function_graph(), "actions")
    if action not in actions:
        actions.append(action)
    with tf.init_scope():
        token = tf.constant(0.0)

    def supply() -> Any:
        for each in actions:
            each()
        return token

    at_call_time(("safesummary", id(actions)), supply, token.dtype)


def _function_graph() -> Any:
    graph = ops.get_default_graph()
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def _in_defun() -> bool:
    return isinstance(ops.get_default_graph(), function._FuncGraph)


def _spec(tensor: Any) -> Any:
    rank = tensor.shape.rank
    return tf.TensorSpec(None if rank is None else [None] * rank, tensor.dtype.base_dtype)


def _shaped(tensors: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    for tensor, spec in zip(tensors, specs):
        tensor.set_shape(spec.shape)
    return list(tensors)


def _bind(body: Callable[..., Any], signature: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """`body` as a function of its tensors alone, and their specs."""

    def bound(*tensors: Any) -> list[Any]:
        rest = iter(tensors)
        return list(body(*(next(rest) if isinstance(a, tf.TensorSpec) else a for a in signature)))

    bound.__name__ = "safesummary_" + body.__name__.strip("_")
    return bound, [arg for arg in signature if isinstance(arg, tf.TensorSpec)]


@functools.lru_cache(maxsize=None)
def _concrete(body: Callable[..., Any], signature: tuple[Any, ...], jit: bool, inline: bool) -> Any:
    bound, specs = _bind(body, signature)
    extras: dict[str, Any] = {"jit_compile": True} if jit else {}
    if not inline and not tf.version.VERSION.startswith("1."):
        extras["experimental_attributes"] = {"_noinline": True}
    with tf.init_scope(), tf.device(None):
        return tf.function(bound, autograph=False, **extras).get_concrete_function(*specs)


@functools.lru_cache(maxsize=None)
def _defined(body: Callable[..., Any], signature: tuple[Any, ...], jit: bool, inline: bool) -> Any:
    with tf.Graph().as_default():  # away from the caller's device and name scopes
        defined = _defun(*_bind(body, signature), noinline=(jit or not inline) or None)
    if jit:
        defined._set_c_attrs({"_XlaMustCompile": _TRUE})
    if jit or not inline:  # or Grappler would optimise a copy for each tag
        defined._set_c_attrs({"_nospecialize": _TRUE})
    return defined


def _defun(body: Callable[..., Any], specs: Sequence[Any], **attributes: Any) -> Any:
    """Traces `body`. The name ends in a hash of the definition, so that graphs can be merged."""
    results = []

    def traced(*inputs: Any) -> Any:
        results.append(body(*_shaped(inputs, specs)))
        return results[0]

    traced.__name__ = body.__name__ if body.__name__.isidentifier() else "branch"
    names = [f"input{index}" for index in range(len(specs))]
    defined = function._DefinedFunction(traced, names, [s.dtype for s in specs], **attributes)
    defined._create_definition_if_needed()
    defined.returns_list = isinstance(results[0], list)
    defined.output_specs = [tf.TensorSpec(t.shape, t.dtype) for t in tf.nest.flatten(results[0])]
    return defined
