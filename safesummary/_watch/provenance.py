"""What a graph does not record: the loss, the layer around an op, and whose gradient an op is.

The functions that take `stock` wrap TensorFlow and Keras, and change nothing that they do.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from .._core import options
from .._core.guard import guard
from .._tf import (
    frames,
    graphs,
    in_xla,
    replica_id,
    single_ops,
    state_of,
    tf,
    unobserved,
    v1,
    variables,
)
from .._tf.types import Graph, Op, Tensor
from .._tf.variables import Layer, Variable

LAYER, BACKWARD, GRADIENT_OF, UPDATE = "layer", "backward", "gradient_of", "update"
"""The kinds of call whose ops are remembered."""


class LayerCall(NamedTuple):
    name: str
    kind: type
    stack: frames.Stack
    identity: int


class Differentiation(NamedTuple):
    """One call of `tape.gradient` or `tf.gradients` in a graph."""

    loss: Tensor | None
    gradients: list[Tensor]
    weights: list[Variable]
    """For each gradient, what it is the gradient of."""


class TapeEntry(NamedTuple):
    """What a tape remembers of an op: the tensors that its gradient needs."""

    type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]


class _Span(NamedTuple):
    """The ops that were made during one call. An inner span ends, and so is listed, first."""

    start: int
    stop: int
    subject: Any


class _OfGraph:
    def __init__(self) -> None:
        self.spans: dict[str, list[_Span]] = collections.defaultdict(list)
        """By the kind of call."""
        self.differentiations: list[Differentiation] = []
        self.is_compiled = False
        """Whether those were made under XLA."""
        self.applied: set[int] = set()
        """The `id`s of those whose gradients are being checked."""
        self.fit_batches: dict[int, tuple[Any, list[tuple[str, Any]]]] = {}
        """By replica: what `fit` gave the step, and its parts by name."""


class _Eager(threading.local):
    calls: tuple[LayerCall, ...] = ()
    """Those that are in progress, innermost first."""
    entry: tuple[str, list[int], list[int]] | None = None
    """The `TapeEntry` of the op whose gradient is being computed, with numbers for tensors."""
    batch: list[tuple[str, Any]] | None = None
    """The parts of what `fit` gave the step, by name."""

    def __init__(self) -> None:
        self.state: dict[int, tuple[str, Tensor, Tensor]] = {}
        """Of each layer called since the last update: a name, a handle, and its value before."""


running = _Eager()
_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def quietly(outcome: str) -> guard:
    """Watching is work that stock does not do, so its failures only warn."""
    return guard("watch", outcome, outcome, lenient=True)


def call_layer(stock: Callable[..., Any], layer: Layer, *args: Any, **kwargs: Any) -> Any:
    _layers[id(layer)] = layer
    with span(LAYER, _layer_call(layer)):
        return stock(layer, *args, **kwargs)


def _layer_call(layer: Layer) -> LayerCall:
    if not tf.executing_eagerly():
        return LayerCall(layer.name, type(layer), frames.stack(), id(layer))
    if options.current().bad_update != "apply":
        with quietly("cannot put back a layer's state"), unobserved():
            _remember_state(layer)
    line = frames.running_line()
    return LayerCall(layer.name, type(layer), [line] if line else [], id(layer))


def _remember_state(layer: Layer) -> None:
    for variable in variables.state_of(layer):
        handle = variables.local_handle(variable)
        if graphs.is_eager(handle) and id(handle) not in running.state:
            running.state[id(handle)] = variables.name_of(variable), handle, variables.read(handle)


def graph_gradients(stock: Callable[..., Any], ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    with span(BACKWARD, True):
        return note_gradients(ys, xs, stock(ys, xs, *args, **kwargs))


def graph_op_gradient(stock: Callable[..., Any], scope: str, op: Op, *args: Any) -> Any:
    with span(GRADIENT_OF, op):
        return stock(scope, op, *args)


def tape_op_gradient(stock: Callable[..., Any], kind: str, *args: Any) -> Any:
    inputs, outputs = args[2] or (), args[3] or ()
    if not tf.executing_eagerly():
        with span(GRADIENT_OF, TapeEntry(kind, inputs, outputs)):
            return stock(kind, *args)
    running.entry = kind, single_ops.numbers(inputs), single_ops.numbers(outputs)
    try:
        return stock(kind, *args)
    finally:
        running.entry = None


def unpack_batch(stock: Callable[..., Any], data: Any) -> Any:
    parts = stock(data)
    named = list(zip(("x", "y", "sample_weight"), parts))
    if tf.executing_eagerly():
        running.batch = named
    else:
        state_of(v1.get_default_graph(), _OfGraph).fit_batches.setdefault(
            replica_id(), (data, named)
        )
    return parts


def batch_of(graph: Graph) -> tuple[Any, dict[str, str]]:
    """What the step was given, and for each of its tensors' names what the user calls it."""
    if replica_id() in state_of(graph, _OfGraph).fit_batches:
        batch, roots = state_of(graph, _OfGraph).fit_batches[replica_id()]
    else:
        is_function = graph.building_function and not getattr(graph, "is_control_flow_graph", False)
        batch = graphs.arguments(graph) if is_function else ()
        tensors = [list(filter(tf.is_tensor, tf.nest.flatten(each))) for each in batch]
        roots = [(graphs.argument_name(t[0]), each) for t, each in zip(tensors, batch) if t]
    found = (pair for name, part in roots for pair in leaves(name, part))
    return batch, {leaf.name: name for name, leaf in found if is_in(graph, leaf)}


def leaves(name: str, structure: Any, depth: int = 9) -> Iterator[tuple[str, Any]]:
    """Each with the expression that leads to it, such as `x['age']`."""
    if depth and isinstance(structure, (dict, list, tuple)):
        for key, item in structure.items() if isinstance(structure, dict) else enumerate(structure):
            yield from leaves(f"{name}[{key!r}]", item, depth - 1)
    else:
        yield name, structure


def is_in(graph: Graph, value: object) -> bool:
    return isinstance(value, tf.Tensor) and not graphs.is_eager(value) and value.graph is graph


def note_gradients(target: Any, sources: Any, gradients: Any) -> Any:
    with quietly("left the loss unchecked"):
        noted = differentiation(target, sources, gradients)
        known = state_of(v1.get_default_graph(), _OfGraph)
        known.differentiations.append(noted)
        known.is_compiled = in_xla()
    return gradients


def differentiation(target: Any, sources: Any, gradients: Any) -> Differentiation:
    loss, *others = tf.nest.flatten(target) or [None]
    is_loss = not others and isinstance(loss, tf.Tensor) and loss.dtype.is_floating
    pairs = zip(map(dense, tf.nest.flatten(gradients)), tf.nest.flatten(sources))
    found = [pair for pair in pairs if isinstance(pair[0], tf.Tensor)]
    return Differentiation(loss if is_loss else None, [g for g, _ in found], [w for _, w in found])


def dense(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def take_differentiations(gradients: Sequence[Tensor]) -> Tensor | None:
    """Marks the calls that led to `gradients` as applied, and returns the loss of the last."""
    graph = v1.get_default_graph()
    behind = graphs.upstream(gradient.op for gradient in gradients)
    noted = state_of(graph, _OfGraph).differentiations
    used = [each for each in noted if any(g.op in behind for g in each.gradients)]
    state_of(graph, _OfGraph).applied.update(map(id, used))
    return used[-1].loss if used else None


def take_unapplied(graph: Graph) -> list[Differentiation]:
    """The gradients of variables that `graph` has computed, and has given to no optimizer."""
    noted = state_of(graph, _OfGraph)
    found = [each for each in noted.differentiations if id(each) not in noted.applied]
    noted.applied.update(map(id, found))
    return [each for each in found if each.weights and all(map(is_variable, each.weights))]


def has_update(graph: Graph) -> bool:
    return bool(state_of(graph, _OfGraph).spans[UPDATE])


def has_gradients(graph: Graph) -> bool:
    return bool(state_of(graph, _OfGraph).differentiations)


def is_compiled(graph: Graph) -> bool:
    return state_of(graph, _OfGraph).is_compiled


def is_variable(value: object) -> bool:
    return isinstance(variables.unwrapped(value), tf.Variable)


def layer_state() -> list[Variable]:
    """The statistics and seeds of every layer that has been called."""
    return [each for layer in list(_layers.values()) for each in variables.state_of(layer)]


def state_of_call(call: LayerCall) -> list[Variable]:
    layer = _layers.get(call.identity)
    return variables.state_of(layer) if type(layer) is call.kind else []


def variable_names(known: Iterable[Variable], weights: Iterable[Variable]) -> dict[int, str]:
    """By the `id` of a handle. Keras 3 has a longer name for a variable than TensorFlow has."""
    trained = (each for layer in list(_layers.values()) for each in variables.weights_of(layer))
    everything = filter(is_variable, (*known, *trained, *layer_state(), *weights))
    return {
        id(h): variables.name_of(each) for each in everything for h in variables.handles_of(each)
    }


def around(kind: str, op: Op) -> list[Any]:
    """The subjects of the calls during which `op` was made, innermost first."""
    spans = state_of(op.graph, _OfGraph).spans[kind]
    position = graphs.position(op) if spans else 0
    return [each.subject for each in spans if each.start <= position < each.stop]


def forward_of(op: Op) -> Op | None:
    """The op whose gradient `op` is a part of, if there is exactly one that it can be."""
    noted = next(iter(around(GRADIENT_OF, op)), None)
    if not isinstance(noted, TapeEntry):
        return noted
    outputs = [tensor for tensor in noted.outputs if is_in(op.graph, tensor)]
    if outputs:
        return outputs[0].op  # type: ignore[union-attr]
    readers = [set(t.consumers()) for t in noted.inputs if is_in(op.graph, t)]  # type: ignore[union-attr]
    shared = set.intersection(*readers) if readers else set()
    found = [each for each in shared if each.type == noted.type and not around(BACKWARD, each)]
    return found[0] if len(found) == 1 else None


@contextlib.contextmanager
def span(kind: str, subject: Any) -> Iterator[None]:
    """Remembers which ops are made in its block."""
    if tf.executing_eagerly():
        outer = running.calls
        running.calls = (subject, *outer) if kind == LAYER else outer
        try:
            yield
        finally:
            running.calls = outer
        return
    graph = v1.get_default_graph()
    start = graphs.size(graph)
    yield
    state_of(graph, _OfGraph).spans[kind].append(_Span(start, graphs.size(graph), subject))
