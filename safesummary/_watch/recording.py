"""Records the ops that run eagerly under a tape, so that a bad step can be run again.

It keeps only what a replay cannot compute: the tensors that came from outside, and the results of
stateful ops. The step's activations are freed as they are without it.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from .._tf import frames, single_ops
from .._tf.single_ops import number
from .._tf.types import Graph, Tensor
from . import lineage, provenance, resources
from .lineage import UNKNOWN, Place, Step, Value
from .provenance import LayerCall
from .replay import Replay

_LAYER_CALL = provenance.call_layer.__code__
_MOST_OPS = 200_000
"""A tape that stays open for longer, as over an episode of a game, is not recorded."""


class _Entry(NamedTuple):
    type: str
    attributes: single_ops.Attributes
    inputs: list[int]
    outputs: list[int]
    results: Sequence[Tensor] | None
    """Of an op that cannot be run again."""
    function: Graph | None
    line: frames.Line | None
    """None if there is no code of the user's inside the innermost layer."""
    calls: Sequence[LayerCall]
    is_backward: bool
    gradient_of: tuple[str, list[int], list[int]] | None
    """The type of the forward op, and those of its inputs and outputs that the tape kept."""


class _EagerStep(Step):
    is_eager = True

    def __init__(self, entries: list[_Entry], index: int) -> None:
        self._entries, self._entry = entries, entries[index]
        self.op = index
        self.type = "PartitionedCall" if self._entry.function else self._entry.type

    def is_backward(self) -> bool:
        return self._entry.is_backward

    def forward_op(self) -> int | None:
        kind, inputs, outputs = self._entry.gradient_of or ("", [], [])
        found = [
            index
            for index, each in enumerate(self._entries)
            if each.type == kind and {*inputs} <= {*each.inputs} and {*outputs} <= {*each.outputs}
        ]
        return found[0] if len(found) == 1 else None

    def place(self) -> Place:
        layers = self._entry.calls
        line = self._entry.line or (frames.user_frame(layers[0].stack) if layers else None)
        return Place(line, layers)


class Recording:
    """Attributes:
    outside: by number, the tensors that no recorded op made.
    first_reads: by the `id` of its handle, what a variable held when it was first read.
    written: the handles of the variables that were then assigned, by `id`.
    assigned: the numbers of the tensors that were assigned to those.
    problem: why the recording is incomplete.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Any, ...]] = []
        """The fields of each `_Entry`. A plain tuple is quicker to make."""
        self._made: set[int] = set()
        self.outside: dict[int, Tensor] = {}
        self.first_reads: dict[int, Tensor] = {}
        self.written: dict[int, Tensor] = {}
        self.assigned: list[int] = []
        self.problem: str | None = None
        self.is_backward = False

    def __call__(
        self, kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **where: Any
    ) -> None:
        """This runs after every op, so it must be quick and must not raise."""
        if where.get("graph") is None and self.problem is None:
            try:
                self._add(kind if isinstance(kind, str) else kind.decode(), inputs, attrs, outputs)
            except (AttributeError, TypeError, KeyError) as error:
                self._give_up(f"an op could not be recorded ({error})")

    def _add(self, kind: str, inputs: Sequence[Tensor], attrs: Any, outputs: Any) -> None:
        given, made = list(map(number, inputs)), list(map(number, outputs or ()))
        if not self._made.issuperset(given):
            for key, tensor in zip(given, inputs):
                if key not in self._made:
                    self.outside[key] = tensor
        self._made.update(made)
        results = function = None
        if not single_ops.is_repeatable(kind):
            results = outputs or ()
            if kind == "ReadVariableOp":
                self.first_reads.setdefault(id(inputs[0]), outputs[0])
            elif kind.startswith("Assign") and id(inputs[0]) in self.first_reads:
                self.written[id(inputs[0])] = inputs[0]
                self.assigned.append(given[1])
            else:
                function = single_ops.running_function(kind)
        running = provenance.running
        forward = running.entry
        is_placed = not forward and kind != "ReadVariableOp"
        line = frames.running_line(_LAYER_CALL) if is_placed or function else None
        where = line, running.calls, self.is_backward, forward
        self._entries.append((kind, attrs or (), given, made, results, function, *where))
        if len(self._entries) > _MOST_OPS:
            self._give_up(f"its tape saw over {_MOST_OPS:,} ops")

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        for kept in (self._entries, self._made, self.outside):
            kept.clear()

    def run_again(
        self, replay: Replay, source: Callable[[Tensor], Value], wanted: Sequence[int]
    ) -> Mapping[int, Value]:
        """`source` gives the value of a tensor from outside, or the `Cell` of a handle."""
        values = {key: source(tensor) for key, tensor in self.outside.items()}
        entries = list(map(_Entry._make, self._entries))
        uses = collections.Counter(key for entry in entries for key in entry.inputs)
        uses.update(wanted)
        for index, entry in enumerate(entries):
            step, inputs = _EagerStep(entries, index), [values[key] for key in entry.inputs]
            action = functools.partial(_results, replay, step, entry, inputs, source)
            results = replay.attempt(step, len(entry.outputs), action)
            values.update(zip(entry.outputs, results))
            uses.subtract(entry.inputs)
            for key in (*entry.inputs, *entry.outputs):
                if not uses[key]:
                    values.pop(key, None)
        return values


def _results(
    replay: Replay,
    step: Step,
    entry: _Entry,
    inputs: list[Value],
    source: Callable[[Tensor], Value],
) -> list[Value]:
    if entry.type == "VarHandleOp":
        return list(map(source, entry.results or ()))
    if entry.type == "ReadVariableOp" and isinstance(inputs[0].tensor, resources.Cell):
        return [lineage.source(entry.results[0], "variable", inputs[0].tensor.name)]  # type: ignore[index]
    if entry.results is not None:
        again = replay.call(entry.function, inputs, ()) if entry.function else []
        return replay.reconcile(step, inputs, again, entry.results)
    if any(each.tensor is None for each in inputs):
        return [UNKNOWN] * len(entry.outputs)
    run = functools.partial(single_ops.run, entry.type, entry.attributes, len(entry.outputs))
    return replay.tracker.follow(step, inputs, run([each.tensor for each in inputs]), run)
