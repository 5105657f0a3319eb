"""What a graph or a tape does not record: the layer around an op, and whose gradient an op is.

The hooks note it here while the program builds or runs its step, and the replay looks it up.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from ..._tf import frames, replica_id, state_of, tf, v1
from ..._tf.training import graphs, single_ops, variables
from ..._tf.training.variables import Layer, Variable
from ..._tf.types import Graph, Op

# The kinds of call whose ops are remembered.
LAYER = "layer"
BACKWARD = "backward"
GRADIENT_OF = "gradient_of"
UPDATE = "update"

NamedParts = Sequence[Any]
"""The parts of a batch, each as a pair of its name and itself."""


class LayerCall(NamedTuple):
    name: str
    kind: type
    stack: frames.Stack
    identity: int


class TapeEntry(NamedTuple):
    """What a tape remembers of an op: the tensors that its gradient needs.

    For an eager op they are given by their numbers, so that they can be freed.
    """

    type: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class _Span(NamedTuple):
    """The ops that were made during one call. An inner span ends, and so is listed, first."""

    start: int
    stop: int
    subject: Any


class _GraphOrigins:
    """What has been noted while one graph was built."""

    def __init__(self) -> None:
        self.spans: dict[str, list[_Span]] = collections.defaultdict(list)
        """By the kind of call."""
        self.fit_batches: dict[int, tuple[Any, NamedParts]] = {}
        """By replica: what `fit` gave the step, and the parts into which Keras unpacked it."""
        self.given_batches: Sequence[Any] = ()
        """For each replica, what Keras gave a step that may not have it unpacked."""


class _EagerOrigins(threading.local):
    """Where this thread's eager ops are coming from right now."""

    calls: tuple[LayerCall, ...] = ()
    """The layers that are being called, innermost first."""
    entry: TapeEntry | None = None
    """The op whose gradient is being computed."""
    batch: NamedParts = ()
    """What `fit` gave the step."""


running = _EagerOrigins()
_called_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def span(kind: str, subject: Any = True) -> Iterator[None]:
    """Remembers which ops of a graph are made in its block. Eagerly it does nothing."""
    if tf.executing_eagerly():
        yield
        return
    graph = v1.get_default_graph()
    start = graphs.size(graph)
    yield
    state_of(graph, _GraphOrigins).spans[kind].append(_Span(start, graphs.size(graph), subject))


@contextlib.contextmanager
def calling(layer: Layer) -> Iterator[None]:
    """Lays the ops in its block to `layer`."""
    _called_layers[id(layer)] = layer
    if not tf.executing_eagerly():
        with span(LAYER, LayerCall(layer.name, type(layer), frames.stack(), id(layer))):
            yield
        return
    line = frames.running_line()
    outer = running.calls
    running.calls = (LayerCall(layer.name, type(layer), [line] if line else [], id(layer)), *outer)
    try:
        yield
    finally:
        running.calls = outer


def differentiate(entry: TapeEntry, gradient: Callable[[], Any]) -> Any:
    """Calls the `gradient` of a tape's `entry`, and lays its ops to that."""
    if not tf.executing_eagerly():
        with span(GRADIENT_OF, entry):
            return gradient()
    numbers = map(single_ops.numbers, (entry.inputs, entry.outputs))
    running.entry = TapeEntry(entry.type, *numbers)
    try:
        return gradient()
    finally:
        running.entry = None


def note_fit_batch(data: Any, parts: NamedParts) -> None:
    if tf.executing_eagerly():
        running.batch = parts
    else:
        batches = state_of(v1.get_default_graph(), _GraphOrigins).fit_batches
        batches.setdefault(replica_id(), (data, parts))


def note_given_batches(batches: Sequence[Any]) -> None:
    noted = state_of(v1.get_default_graph(), _GraphOrigins)
    noted.given_batches = batches
    noted.fit_batches.clear()  # one function may hold several steps


def parts_of_batch(data: Any) -> NamedParts:
    """As Keras names them."""
    is_split = type(data) in (tuple, list) and len(data) <= 3
    return list(zip(("x", "y", "sample_weight"), data if is_split else [data]))


def enclosing_calls(kind: str, op: Op) -> list[Any]:
    """The subjects of the spans during which `op` was made, innermost first."""
    spans = state_of(op.graph, _GraphOrigins).spans[kind]
    index = graphs.index_of(op) if spans else 0
    return [subject for start, stop, subject in spans if start <= index < stop]


def forward_of(op: Op) -> Op | None:
    """The op whose gradient `op` is a part of, if there is exactly one that it can be."""
    noted = next(iter(enclosing_calls(GRADIENT_OF, op)), None)
    if not isinstance(noted, TapeEntry):
        return noted
    outputs = [tensor for tensor in noted.outputs if graphs.is_in(op.graph, tensor)]
    if outputs:
        return outputs[0].op
    inputs = [tensor for tensor in noted.inputs if graphs.is_in(op.graph, tensor)]
    readers = set.intersection(*(set(tensor.consumers()) for tensor in inputs)) if inputs else set()
    alike = [reader for reader in readers if reader.type == noted.type]
    found = [reader for reader in alike if not enclosing_calls(BACKWARD, reader)]
    return found[0] if len(found) == 1 else None


def batch_of(graph: Graph) -> tuple[Any, dict[str, str]]:
    """What the step was given, and for each of its tensors' names what the user calls it."""
    noted = state_of(graph, _GraphOrigins)
    given = noted.given_batches
    parts: NamedParts
    is_in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if len(given) > 1 and not is_in_replica:  # the check is for all replicas
        batch = list(given)
        named = enumerate(map(parts_of_batch, given))
        parts = [(f"replica {at}'s {name}", part) for at, own in named for name, part in own]
    elif replica_id() in noted.fit_batches:
        batch, parts = noted.fit_batches[replica_id()]
    elif given:
        batch = given[replica_id() % len(given)]
        parts = parts_of_batch(batch)
    else:
        batch, parts = _arguments(graph)
    found = (pair for name, part in parts for pair in leaves(name, part))
    return batch, {leaf.name: name for name, leaf in found if graphs.is_in(graph, leaf)}


def _arguments(graph: Graph) -> tuple[Any, NamedParts]:
    is_function = graph.building_function and not getattr(graph, "is_control_flow_graph", False)
    arguments = graphs.arguments(graph) if is_function else ()
    parts = []
    for argument in arguments:
        first = next(filter(tf.is_tensor, tf.nest.flatten(argument)), None)
        if first is not None:
            parts.append((graphs.argument_name(first), argument))
    return arguments, parts


def leaves(name: str, structure: Any, depth: int = 9) -> Iterator[tuple[str, Any]]:
    """The leaves of a structure, each with the expression that leads to it, such as `x['age']`."""
    if depth and isinstance(structure, tuple) and hasattr(structure, "_fields"):
        for field, item in zip(structure._fields, structure):
            yield from leaves(f"{name}.{field}", item, depth - 1)
    elif depth and isinstance(structure, (dict, list, tuple)):
        for key, item in structure.items() if isinstance(structure, dict) else enumerate(structure):
            yield from leaves(f"{name}[{key!r}]", item, depth - 1)
    else:
        yield name, structure


def layer_state() -> list[Variable]:
    """The statistics and seeds of every layer that has been called."""
    layers = list(_called_layers.values())
    return [variable for layer in layers for variable in variables.untrained_of(layer)]


def state_of_call(call: LayerCall) -> list[Variable]:
    """The statistics and seeds of the layer that was called, if it still exists."""
    layer = _called_layers.get(call.identity)
    return variables.untrained_of(layer) if type(layer) is call.kind else []


def variable_names(known: Iterable[Variable], weights: Iterable[Variable]) -> dict[int, str]:
    """The names of all variables that we know of, by the `id` of a handle.

    Keras 3 has a longer name for a variable than TensorFlow has, so the later sources win.
    """
    layers = list(_called_layers.values())
    trained = (weight for layer in layers for weight in variables.weights_of(layer))
    everything = filter(variables.is_variable, (*known, *trained, *layer_state(), *weights))
    return {
        id(handle): variables.name_of(variable)
        for variable in everything
        for handle in variables.handles_of(variable)
    }
