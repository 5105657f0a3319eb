"""Records the ops that run eagerly under a tape, so that a bad step can be run again.

It keeps only what a replay cannot compute: the tensors that came from outside, and the results of
stateful ops. The step's activations are freed as they are without it.
"""

from __future__ import annotations

import itertools
import weakref
from types import CodeType
from typing import Any, NamedTuple, Sequence

from ..._tf import frames, state_of, tf
from ..._tf.training import single_ops, variables
from ..._tf.training.single_ops import number
from ..._tf.types import Graph, Tensor
from . import origins
from .origins import LayerCall, TapeEntry

MOST_OPS = 200_000
"""A tape that stays open for longer, as over an episode of a game, is not recorded."""
MOST_BYTES = 128 << 20
"""Nor is one for which we would keep more than this, besides the largest tensor. That one is
usually the batch. Further inputs are only borrowed, for as long as the program keeps them."""


class Entry(NamedTuple):
    """One op that has run. Its tensors are given by their numbers.

    Attributes:
        results: its results themselves, if it cannot be run again.
        function: its graph, if it is the call of a `tf.function`.
        line: the user's line, or None if the user has no code inside the innermost layer.
        gradient_of: the forward op, if this op is a part of its gradient.
    """

    type: str
    attributes: single_ops.Attributes
    inputs: list[int]
    outputs: list[int]
    results: Sequence[Tensor] | None
    function: Graph | None
    line: frames.Line | None
    calls: Sequence[LayerCall]
    is_backward: bool
    gradient_of: TapeEntry | None


class Recording:
    """The ops under one tape, or under several that are nested. It is an op callback.

    Attributes:
        outside: by number, the tensors that no recorded op made.
        first_reads: by the `id` of its handle, what a variable held when it was first read.
        assigned: the numbers of the tensors that were assigned to variables.
        problem: why the recording is incomplete.
        is_backward: whether the tape is computing gradients now.
    """

    def __init__(self, layer_call: CodeType) -> None:
        """The search for an op's line ends at a running call of the code `layer_call`."""
        self.outside: dict[int, Tensor] = {}
        self.first_reads: dict[int, Tensor] = {}
        self.assigned: list[int] = []
        self.problem: str | None = None
        self.is_backward = False
        self._layer_call = layer_call
        self._entries: list[tuple[Any, ...]] = []
        """The fields of each `Entry`. A plain tuple is quicker to make."""
        self._known: set[int] = set()
        """The numbers of all tensors that were met."""
        self._kept_bytes = 0
        self._largest_bytes = 0
        self._borrowed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._borrowed_count = 0

    def keep_borrowed(self) -> None:
        """Completes `outside` for a replay, or sets `problem` if that is no longer possible."""
        self.outside.update(self._borrowed)
        if self.problem is None and self._has_lost_an_input():
            self._give_up(_too_large())

    def inputs_behind(self, results: Sequence[Tensor | None]) -> list[Tensor]:
        """Those of the tensors from `outside` that the `results` were computed from."""
        behind = set(single_ops.numbers(results))
        for _, _, inputs, outputs, _, function, *_ in reversed(self._entries):
            if not behind.isdisjoint(outputs):
                behind.update(
                    inputs if function is None else _that_reach_a_result(inputs, function)
                )
        return [tensor for key, tensor in self.outside.items() if key in behind]

    def entries(self) -> list[Entry]:
        return list(map(Entry._make, self._entries))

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
        given = list(map(number, inputs))
        made = list(map(number, outputs or ()))
        if not self._known.issuperset(given):
            self._keep_inputs(given, inputs)
        self._known.update(made)
        results = None
        function = None
        if not single_ops.is_repeatable(kind):
            results = outputs or ()
            function = self._keep_effects(kind, inputs, results)
        forward = origins.running.entry
        is_placed = not forward and kind != "ReadVariableOp"
        line = frames.running_line(self._layer_call) if is_placed or function else None
        where = line, origins.running.calls, self.is_backward, forward
        self._entries.append((kind, attrs or (), given, made, results, function, *where))
        if len(self._entries) > MOST_OPS:
            self._give_up(f"its tape saw over {MOST_OPS:,} ops")
        elif self._kept_bytes - self._largest_bytes > MOST_BYTES or self._has_lost_an_input():
            self._give_up(_too_large())

    def _has_lost_an_input(self) -> bool:
        return self._borrowed_count > 0 and len(self._borrowed) < self._borrowed_count

    def _keep_inputs(self, numbers: list[int], inputs: Sequence[Tensor]) -> None:
        for key, tensor in zip(numbers, inputs):
            if key in self._known:
                continue
            self._known.add(key)
            size = single_ops.size_in_bytes(tensor)
            if self._kept_bytes + size - max(self._largest_bytes, size) > MOST_BYTES:
                self._borrowed[key] = tensor
                self._borrowed_count += 1
            else:
                self.outside[key] = tensor
                self._count(size)

    def _keep_effects(self, kind: str, inputs: Sequence[Tensor], results: Any) -> Graph | None:
        """Notes what an op that cannot be run again did. Gives its graph, if it is a function."""
        if kind == "ReadVariableOp":  # its result is the variable's own memory
            self.first_reads.setdefault(id(inputs[0]), results[0])
            return None
        variables.note_eager_op(kind, inputs)
        for tensor in results:
            self._count(single_ops.size_in_bytes(tensor))
        if kind.startswith("Assign") and inputs[1].dtype.is_floating:
            self.assigned.append(number(inputs[1]))
            return None
        return single_ops.running_function(kind)

    def _count(self, size: int) -> None:
        self._kept_bytes += size
        self._largest_bytes = max(self._largest_bytes, size)

    def _give_up(self, problem: str) -> None:
        """Only the variables' handles stay, by which they can still be looked at after a skip."""
        self.problem = problem
        inputs = self.outside.items()
        self.outside = {key: tensor for key, tensor in inputs if tensor.dtype == tf.resource}
        self._entries.clear()
        self._known.clear()


def _that_reach_a_result(inputs: list[int], function: Graph) -> list[int]:
    known = state_of(function, _UsedInputs)
    if not known:
        known += [x.dtype != tf.resource or variables.reaches_a_result(x) for x in function.inputs]
    return list(itertools.compress(inputs, known))


class _UsedInputs(list):
    """For each input of a function, whether its results depend on it."""


def _too_large() -> str:
    return f"its inputs and random draws take over {MOST_BYTES >> 20} MB"
