"""Follows NaN and Inf forward through a replay, so that each bad value knows where it was born."""

from __future__ import annotations

import collections
from typing import Any, Callable, Hashable, NamedTuple, Optional, Sequence

import numpy as np

from .._tf import frames, tf
from .._tf.types import Tensor
from . import reasons
from .facts import Facts, describe, widened
from .provenance import LayerCall

_MAKES_NO_USE = frozenset({"ZerosLike", "OnesLike"})


class Place(NamedTuple):
    """Where in the program an op is."""

    line: frames.Line | None
    layers: Sequence[LayerCall] = ()
    """Innermost first."""
    scope: str = ""
    nesting: Sequence[str] = ()
    """The loops, branches and functions around it, innermost first."""


class Step:
    """One run of one op. Graphs and eager steps each have their own kind."""

    type: str
    op: Hashable
    """The same for each run of the op."""
    run = 0
    """How often the op had run before."""
    is_eager = False

    def is_backward(self) -> bool:
        raise NotImplementedError

    def forward_op(self) -> Hashable | None:
        """The op whose gradient this one is a part of."""
        raise NotImplementedError

    def place(self) -> Place:
        raise NotImplementedError


class Birth:
    """The first value that was not finite. It is a source's, or else the result of `step`."""

    def __init__(self, facts: Facts, step: Step | None, kind: str = "op", name: str = "") -> None:
        self.facts, self.step, self.name = facts, step, name
        self.kind = kind
        """"op", "batch", "variable", "constant", or "opaque" for an op that was not run again."""
        self.value: np.ndarray | None = None
        """Of a source."""
        self.reason: str | None = None
        self.dropped_by: Step | None = None
        """An op of the forward pass that took the bad values and gave finite ones."""
        self.made_from: list[frozenset[str] | None] = []
        """As in the `Value` of each input of `step` that holds floats."""
        self.bad_rows: np.ndarray | None = None
        """Of an op's result: for each index of its first axis, whether that is not finite."""

    @property
    def may_be_a_mask(self) -> bool:
        return self.facts.like_a_mask and reasons.OVERFLOWS not in (self.reason or "")


class Lineage(NamedTuple):
    birth: Birth
    first_use: Step | None = None
    became_nan: tuple[Step, Optional[str]] | None = None
    """For a -Inf, which may be meant as a mask: the op that turned it to NaN, and why."""
    in_backward: Step | None = None
    """The first op of the backward pass that it spoiled."""


class Value(NamedTuple):
    tensor: Any
    """An eager tensor, a stand-in for a resource, or None if the replay could not compute it."""
    facts: Facts | None = None
    """Of a tensor of floats."""
    lineage: Lineage | None = None
    """Of a tensor that is not finite, or of a list that holds one."""
    made_from: frozenset[str] | None = None
    """The names of the variables that it depends on, if it depends on no data besides."""


UNKNOWN = Value(None)


def source(tensor: Tensor, kind: str, name: str = "", step: Step | None = None) -> Value:
    facts = describe(tensor)
    is_setting = kind == "constant" and (facts is None or facts.size == 1)  # more may be data
    made_from = frozenset([name]) if kind == "variable" else frozenset() if is_setting else None
    if facts is None or not facts.bad:
        return Value(tensor, facts, None, made_from)
    birth = Birth(facts, step, kind, name)
    birth.value = np.asarray(tensor)
    return Value(tensor, facts, Lineage(birth), made_from)


class Tracker:
    def __init__(self) -> None:
        self.runs: dict[Hashable, list[tuple[Step, list[Facts | None]]]]
        self.runs = collections.defaultdict(list)
        """For each op, each of its runs with what went in."""
        self.births: dict[Step, Birth] = {}

    def follow(
        self,
        step: Step,
        inputs: Sequence[Value],
        outputs: Sequence[Tensor],
        again: Callable[[list[Tensor]], Sequence[Tensor]] | None,
    ) -> list[Value]:
        """Gives `outputs` their lineage. `again` runs the op on other inputs, if it can be."""
        self.note(step, inputs)
        spoiled = sorted((each for each in inputs if each.lineage), key=_gravity, reverse=True)
        known = [each.made_from for each in inputs if each.made_from is not None]
        is_known = again is not None and len(known) == len(inputs) and "Random" not in step.type
        results, made_from = [], frozenset().union(*known) if is_known else None
        for index, tensor in enumerate(outputs):
            facts, lineage = describe(tensor), None
            if facts is not None and facts.bad:
                parent = _cause(inputs, spoiled, again and (lambda x: again(x)[index]))  # noqa: B023
                lineage = self._descend(step, inputs, parent, facts, tensor, again is None)
            elif spoiled and (tensor.dtype == tf.variant or (facts and facts.at_limit)):
                lineage = spoiled[0].lineage  # MaxPool gives the lowest float for a window of NaN
            elif facts is not None and step.type not in _MAKES_NO_USE and not index:
                _note_dropped(step, spoiled)
            results.append(Value(tensor, facts, lineage, made_from))
        return results

    def note(self, step: Step, inputs: Sequence[Value]) -> None:
        step.run = len(self.runs[step.op])
        self.runs[step.op].append((step, [each.facts for each in inputs]))

    def inputs_of(self, step: Step) -> list[Facts]:
        return list(filter(None, self.runs[step.op][step.run][1]))

    def forward_of(self, step: Step) -> tuple[Step, bool] | None:
        """The run that a backward `step` differentiates, and whether it is surely that very run.

        The backward pass goes through the turns of a loop in reverse.
        """
        runs = self.runs.get(step.forward_op())
        if not runs:
            return None
        if len(runs) == len(self.runs[step.op]):
            return runs[-1 - step.run][0], True
        return runs[0][0], len(runs) == 1

    def _descend(
        self,
        step: Step,
        inputs: Sequence[Value],
        parent: Value | None,
        facts: Facts,
        result: Tensor,
        is_opaque: bool,
    ) -> Lineage:
        def reason() -> str | None:
            return reasons.forward(step.type, [each.tensor for each in inputs], result)

        if parent is None or parent.lineage is None:
            birth = self.births[step] = Birth(facts, step, "opaque" if is_opaque else "op")
            birth.reason = None if is_opaque else reason()
            birth.made_from = [each.made_from for each in inputs if each.facts]
            bad = ~np.isfinite(widened(result))
            birth.bad_rows = bad.reshape(len(bad), -1).any(1) if bad.ndim else None
            return Lineage(birth)
        birth, first_use, became_nan, in_backward = parent.lineage
        if not step.is_backward():  # whatever dropped them, they have got past it on another path
            birth.dropped_by = None
        if facts.nan and birth.may_be_a_mask and not became_nan:
            became_nan = step, reason()
        in_backward = in_backward or (step if step.is_backward() else None)
        return Lineage(birth, first_use or step, became_nan, in_backward)


def _cause(
    inputs: Sequence[Value], spoiled: list[Value], again: Callable[[list[Tensor]], Tensor] | None
) -> Value | None:
    """The bad input that spoiled the result, or None if the result is bad by the op's own fault.

    Where that is in doubt, the op is run again with ones in the place of the other bad values. So
    a mask of -Inf that did no harm is passed over, and so is a NaN that was never selected.
    """

    def is_bad_with_only(kept: Birth | None) -> bool:
        assert again is not None
        tensors = [
            _mended(each.tensor) if each.lineage and each.lineage.birth is not kept else each.tensor
            for each in inputs
        ]
        return describe(again(tensors)).bad  # type: ignore[union-attr]

    if not spoiled or again is None or any(each.facts is None for each in spoiled):
        return next(iter(spoiled), None)
    births = [each.lineage.birth for each in spoiled if each.lineage]
    are_masks = all(each.facts and each.facts.like_a_mask for each in spoiled)
    if are_masks and all(birth.may_be_a_mask for birth in births) and is_bad_with_only(None):
        return None
    if len(set(births)) == 1:
        return spoiled[0]
    return next((v for v, birth in zip(spoiled, births) if is_bad_with_only(birth)), spoiled[0])


def _mended(tensor: Tensor) -> Tensor:
    return tf.where(np.isfinite(widened(tensor)), tensor, tf.ones_like(tensor))


def _note_dropped(step: Step, spoiled: list[Value]) -> None:
    for birth in (each.lineage.birth for each in spoiled if each.lineage and each.facts):
        is_clearer = birth.dropped_by is None or not birth.dropped_by.type.startswith("Select")
        if is_clearer and not step.is_backward():
            birth.dropped_by = step


def _gravity(value: Value) -> tuple[bool, ...]:
    """Among several bad inputs, a constant -Inf is the likeliest to be meant."""
    assert value.lineage is not None
    birth = value.lineage.birth
    facts = value.facts or birth.facts
    return facts.nan, facts.posinf, birth.kind != "constant"
