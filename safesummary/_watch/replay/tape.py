"""Runs an eager step again from its `Recording`, and finds the user's names for its inputs."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from ..._core import options
from ..._tf import frames, tf
from ..._tf.training import single_ops, variables
from ..._tf.training.variables import Variable
from ..._tf.types import Tensor
from ..decide import arrays
from ..types import Sources
from . import lineage, origins, resources
from .graph import Replay
from .lineage import as_array
from .plan import GATHERS
from .recording import Entry, Recording
from .values import UNKNOWN, OpRun, Value, Whereabouts

_MOST_ITEMS = 1000
"""A longer list or dict among the user's variables is not searched for the batch."""


class _EagerRun(OpRun):
    is_eager = True

    def __init__(self, entries: list[Entry], index: int) -> None:
        self._entries = entries
        self._entry = entries[index]
        self.op = index
        self.type = "PartitionedCall" if self._entry.function else self._entry.type

    def is_backward(self) -> bool:
        return self._entry.is_backward

    def forward_op(self) -> int | None:
        kind, inputs, outputs = self._entry.gradient_of or ("", [], [])
        found = [
            index
            for index, entry in enumerate(self._entries)
            if entry.type == kind
            if {*inputs} <= {*entry.inputs} and {*outputs} <= {*entry.outputs}
        ]
        return found[0] if len(found) == 1 else None

    def whereabouts(self) -> Whereabouts:
        layers = self._entry.calls
        line = self._entry.line or (frames.user_frame(layers[0].stack) if layers else None)
        return Whereabouts(line, layers)


class TapedStep:
    """A recording with all that will have changed or gone by the time of the update.

    Make it when the tape has given its gradients, while the user's function is still running.
    """

    def __init__(self, recording: Recording, known: Sequence[Variable]) -> None:
        self._recording = recording
        names = origins.variable_names(known, ())
        used = filter(variables.spec, recording.outside.values())
        handles = {id(handle): handle for handle in (*used, *map(variables.local_handle, known))}
        self._variables: dict[int, tuple[str, Tensor]] = {}
        """By the `id` of its handle, each one's name and its value when the step began."""
        self._tables: dict[int, str] = {}
        """The names of those that are too large to read whole."""
        for key, handle in handles.items():
            first = recording.first_reads.get(key)
            is_table = variables.is_gathered_from(handle) and not options.current().save_findings
            if first is None and is_table and variables.is_large(variables.spec(handle)):
                self._tables[key] = names.get(key, "Variable")
                continue
            value = variables.read(handle) if first is None else first
            self._variables[key] = names.get(key, "Variable"), value
        self._arguments = _arguments(recording)

    def sources(self) -> Sources:
        held = reversed(list(self._variables.items()))
        kept = {key: (name, as_array(value)) for key, (name, value) in held}
        return _as_sources(self._arguments)._replace(variables=kept)

    def run(self, replay: Replay, wanted: Sequence[int]) -> Mapping[int, Value]:
        """The values of the tensors with the `wanted` numbers. Any other goes at its last use."""
        values = {key: self._source(tensor) for key, tensor in self._recording.outside.items()}
        entries = self._recording.entries()
        uses = collections.Counter(key for entry in entries for key in entry.inputs)
        uses.update(wanted)
        for index, entry in enumerate(entries):
            run = _EagerRun(entries, index)
            inputs = [values[key] for key in entry.inputs]
            action = functools.partial(_results, replay, run, entry, inputs, self._source)
            values.update(zip(entry.outputs, replay.attempt(run, len(entry.outputs), action)))
            uses.subtract(entry.inputs)
            for key in (*entry.inputs, *entry.outputs):
                if not uses[key]:
                    values.pop(key, None)
        return values

    def _batch(self) -> list[tuple[str, Any]]:
        return [pair for name, part in self._arguments.items() for pair in _arrays(name, part)]

    def _source(self, tensor: Tensor) -> Value:
        """The value of a tensor from outside the tape, or the `Cell` of a variable's handle."""
        if id(tensor) in self._variables:
            name, value = self._variables[id(tensor)]
            return Value(resources.Cell(lineage.source(value, "variable", name), name))
        if id(tensor) in self._tables:
            return Value(resources.Cell(UNKNOWN, self._tables[id(tensor)]))
        if lineage.is_bad(tensor):
            for kind, named in (("batch", self._batch()), ("variable", self._variables.values())):
                for name, value in named:
                    if _is_same(value, tensor):
                        return lineage.source(tensor, kind, name)
        return lineage.source(tensor, "constant")


def batch_of(recording: Recording) -> Sources:
    """The batch alone. Call this too while the user's function is still running."""
    return _as_sources(_arguments(recording))


def _as_sources(arguments: dict[str, Any]) -> Sources:
    leaves = (pair for name, part in arguments.items() for pair in _arrays(name, part))
    batch = {name: as_array(value) for name, value in leaves}
    return Sources(lineage.as_arrays(arguments, as_array), batch)


def _results(
    replay: Replay,
    run: OpRun,
    entry: Entry,
    inputs: list[Value],
    source: Callable[[Tensor], Value],
) -> list[Value]:
    if entry.type == "VarHandleOp":
        return list(map(source, entry.results or ()))
    if entry.results is not None:
        cell = inputs[0].tensor if inputs else None
        if entry.type == "ReadVariableOp" and isinstance(cell, resources.Cell):
            return [lineage.source(entry.results[0], "variable", cell.name)]
        if entry.type in GATHERS and isinstance(cell, resources.Cell) and cell.value is UNKNOWN:
            return [lineage.rows_of_table(entry.results[0], cell.name, inputs[1].tensor)]
        replayed = replay.call(entry.function, inputs, ()) if entry.function else []
        return replay.reconcile(run, inputs, replayed, entry.results)
    if any(value.tensor is None for value in inputs):
        return [UNKNOWN] * len(entry.outputs)
    again = functools.partial(single_ops.run, entry.type, entry.attributes, len(entry.outputs))
    return replay.tracker.follow(run, inputs, again([value.tensor for value in inputs]), again)


def _arguments(recording: Recording) -> dict[str, Any]:
    """By name, the parts of `fit`'s batch or else the user's local variables that the ops took."""
    tensors = [tensor for tensor in recording.outside.values() if tensor.shape.rank]
    given = {name: part for name, part in origins.running.batch if part is not None}
    if any(leaf is tensor for leaf in tf.nest.flatten(given) for tensor in tensors):
        return given
    found: dict[str, Any] = {}
    for names in frames.user_locals():
        for name, value in names.items():
            parts = [array for _, array in _arrays(name, value)]
            is_known = {*map(id, parts)} <= {*map(id, tf.nest.flatten(found))}
            if not is_known and any(_is_same(part, tensor) for part in parts for tensor in tensors):
                found.setdefault(name, value)
        if found:
            break
    return found


def _arrays(name: str, structure: Any) -> Iterator[tuple[str, Any]]:
    """The arrays and tensors of data in a structure, each with the expression that leads to it."""
    if isinstance(structure, (list, tuple, dict)) and len(structure) >= _MOST_ITEMS:
        return
    for path, leaf in origins.leaves(name, structure, depth=3):
        is_data = isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.resource, tf.variant)
        if is_data or isinstance(leaf, np.ndarray):
            yield path, leaf


def _is_same(array: Any, tensor: Tensor) -> bool:
    """Whether `tensor` is `array`, or a conversion of it to another type of number."""
    if array is tensor or tuple(array.shape) != tuple(tensor.shape):
        return array is tensor
    first = arrays.widened(as_array(array))
    exact = as_array(tensor)
    second = arrays.widened(exact)
    if first.dtype.kind not in "fiub" or second.dtype.kind not in "fiub":
        return False
    first = arrays.widened(first.astype(exact.dtype))
    return bool(((first == second) | (first != first) & (second != second)).all())
