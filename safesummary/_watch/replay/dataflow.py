"""Runs the ops of one graph as their inputs arrive, through TensorFlow 1's loops and branches too.

There a branch is a `Switch` that sends its value one way, and a loop is a cycle of ops. So each
value travels with its `Turns`, and an op runs once for each `Turns` in which all its inputs arrive.
"""

from __future__ import annotations

import collections
import heapq
from typing import Callable, Container, Sequence, Tuple

from ..._tf.types import Op
from .values import UNKNOWN, Value

Turns = Tuple[Tuple[str, int], ...]
"""For each v1 loop around a value, outermost first: its name, and its turn."""
Compute = Callable[[Op, "dict[str, Value]", Turns], Sequence[Value]]
"""Gives an op's results, from those of its inputs that other ops have made, by their names."""


class Dataflow:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops
        self._kinds = [op.type[3:] if op.type.startswith("Ref") else op.type for op in ops]
        self._needs: list[int] = []
        self._users: dict[str, list[int]] = collections.defaultdict(list)
        members = set(ops)
        for index, op in enumerate(ops):
            # Before TensorFlow 2.13, a loop's condition has placeholders that are only half built.
            inputs = () if op.type == "Placeholder" else op.inputs
            names = {tensor.name for tensor in inputs if tensor.op in members}
            if self._kinds[index] not in ("Merge", "Placeholder"):
                names |= {"^" + earlier.name for earlier in op.control_inputs if earlier in members}
            self._needs.append(1 if self._kinds[index] == "Merge" else len(names))
            for name in names:
                self._users[name].append(index)
        self._outputs = [[tensor.name for tensor in op.outputs] for op in ops]

    def run(self, compute: Compute, wanted: Container[str]) -> dict[str, Value]:
        """The tensors that are `wanted`. Any other is let go at its last use."""
        arrived: dict[tuple[int, Turns], dict[str, Value]] = collections.defaultdict(dict)
        ready: list[tuple[bool, int, Turns]]
        ready = [(False, index, ()) for index, needs in enumerate(self._needs) if not needs]
        invariants: dict[tuple[Turns, str], list[tuple[str, Value]]] = collections.defaultdict(list)
        begun: collections.Counter[tuple[Turns, str]] = collections.Counter()
        results = {}

        def send(name: str, value: Value, turns: Turns) -> None:
            if name in wanted:
                results[name] = value
            for user in self._users.get(name, ()):
                arrived[user, turns][name] = value
                if len(arrived[user, turns]) == self._needs[user]:
                    # The backward pass pops what the forward pass pushes, so pops go last.
                    heapq.heappush(ready, (self._kinds[user] == "StackPopV2", user, turns))

        def begin(outer: Turns, loop: str, turn: int) -> Turns:
            turns = (*outer, (loop, turn))
            if begun[outer, loop] == turn:
                begun[outer, loop] += 1
                for name, value in invariants[outer, loop]:
                    send(name, value, turns)
            return turns

        while ready:
            _, index, turns = heapq.heappop(ready)
            op = self._ops[index]
            kind = self._kinds[index]
            inputs = arrived.pop((index, turns), {})
            values = _route(op, kind, inputs, turns, compute)
            outputs = [*zip(self._outputs[index], values), ("^" + op.name, UNKNOWN)]
            sent = [(name, value) for name, value in outputs if value is not None]
            destinations = [turns[:-1] if kind == "Exit" else turns]
            if kind == "NextIteration":
                destinations = [begin(turns[:-1], turns[-1][0], turns[-1][1] + 1)]
            elif kind == "Enter":
                loop = op.get_attr("frame_name").decode()
                destinations = [begin(turns, loop, 0)]
                if op.get_attr("is_constant"):
                    invariants[turns, loop] += sent
                    destinations = [(*turns, (loop, n)) for n in range(begun[turns, loop])]
            for destination in destinations:
                for name, value in sent:
                    send(name, value, destination)
        return results


def _route(
    op: Op, kind: str, inputs: dict[str, Value], turns: Turns, compute: Compute
) -> Sequence[Value | None]:
    values = compute(op, inputs, turns)
    if kind != "Switch":
        return values
    data, predicate = values
    taken = None if predicate.tensor is None else int(bool(predicate.tensor))
    return [data if branch == taken else None for branch in (0, 1)]
