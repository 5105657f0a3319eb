"""Finds the variables that a step writes before its update, such as BatchNorm's statistics.

They are checked with the update, and are put back if that is skipped. A graph shows its writes,
whereas an eager step must be followed while it runs.
"""

from __future__ import annotations

import threading
from typing import NamedTuple, Sequence

import numpy as np

from ..._core import options
from ..._tf import tf, v1
from ..._tf.training import graphs, variables
from ..._tf.training.variables import Handle, Layer, Variable
from ..._tf.types import Graph, Op, Tensor
from ..replay import origins, plan
from ..replay.recording import Recording
from . import check
from .update import Update


class TracedWrite(NamedTuple):
    """A variable that a function has written, and the first op that did."""

    name: str
    handle: Handle
    writer: Op


class EagerWrite(NamedTuple):
    """A variable that an eager step may have written, and its value before that."""

    name: str
    handle: Handle
    before: Tensor


def current_values(writes: Sequence[TracedWrite | EagerWrite]) -> list[tuple[str, Tensor]]:
    """The `state` of an `Update`: the name and the value of each of these that holds floats."""
    floats = [write for write in writes if variables.holds_floats(write.handle)]
    return [(write.name, variables.read(write.handle)) for write in floats]


# In a function


def in_function(update: Update) -> list[TracedWrite]:
    """What the function has written since its last update.

    That is the layers' own variables, and the floats that the gradients depend on. A metric is
    neither.
    """
    handles = variables.handles_in(update.graph)
    writers = [(handle, plan.since_last_update(variables.writers(handle))) for handle in handles]
    written = [(handle, ops[0]) for handle, ops in writers if ops]
    if not written:
        return []
    state = origins.layer_state()
    of_layers = {id(variables.local_handle(variable)) for variable in state}
    names = origins.variable_names(variables.used_by(update.graph), state)
    behind = graphs.upstream(gradient.op for gradient in update.gradients)
    trained = {key for weight in update.weights for key in variables.identities(weight)}
    found = []
    for handle, writer in written:
        identity = id(graphs.outermost(handle))
        is_used = variables.holds_floats(handle) and not behind.isdisjoint(handle.consumers())
        if identity not in trained and (identity in of_layers or is_used):
            found.append(TracedWrite(names.get(identity) or handle.op.name, handle, writer))
    return found


# In a Session


def in_session(graph: Graph) -> list[tuple[Variable, list[Op]]]:
    """Each untrained float variable with the ops that may write it, apart from an optimizer's.

    Metrics are local variables, and so are not among these.
    """
    found = []
    for variable in graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES):
        if not variable.trainable and variable.dtype.is_floating and hasattr(variable, "op"):
            writers = variables.writers(variable.op.outputs[0])
            own = [op for op in writers if not origins.enclosing_calls(origins.UPDATE, op)]
            found.append((variable, [op for op in own if op is not variable.initializer]))
    return [(variable, ops) for variable, ops in found if ops]


# Eagerly


class _CalledLayers(threading.local):
    def __init__(self) -> None:
        self.state: dict[int, EagerWrite] = {}
        """That of the layers which this thread has called since its last update."""


_called = _CalledLayers()


def before_layer(layer: Layer) -> None:
    """Remembers the state of a layer that is about to be called, under a tape or not."""
    for variable in variables.untrained_of(layer):
        handle = variables.local_handle(variable)
        if graphs.is_eager(handle) and id(handle) not in _called.state:
            name = variables.name_of(variable)
            _called.state[id(handle)] = EagerWrite(name, handle, variables.read(handle))


def take_spoiled() -> list[EagerWrite]:
    """The state that `before_layer` saw finite, and that no longer is."""
    floats = [write for write in _called.state.values() if write.before.dtype.is_floating]
    _called.state = {}
    if not floats:
        return []
    sizes = check.half_squares([variables.read(write.handle) for write in floats])
    bad = [write for write, size in zip(floats, sizes) if not np.isfinite(size)]
    return [write for write in bad if np.isfinite(check.half_squares([write.before])).all()]


def before_tape(recording: Recording) -> None:
    """Remembers the state of all layers, because a nested function does not show what it reads."""
    for handle in filter(graphs.is_eager, map(variables.local_handle, origins.layer_state())):
        recording.first_reads[id(handle)] = variables.read(handle)


def under_tape(recording: Recording) -> list[EagerWrite]:
    """The state of layers that the recorded ops have used."""
    if not recording.written and options.current().bad_update == "apply":
        return []
    inputs = recording.outside.values()
    used = {id(tensor): tensor for tensor in inputs if tensor.dtype == tf.resource}
    used.update(recording.written)
    return [
        EagerWrite(variables.name_of(variable), used[key], recording.first_reads[key])
        for variable in origins.layer_state()
        for key in map(id, variables.handles_of(variable))
        if key in used and key in recording.first_reads
    ]
