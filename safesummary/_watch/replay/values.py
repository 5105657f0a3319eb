"""What a replay passes from op to op: each value, with where it came from."""

from __future__ import annotations

from typing import Any, Hashable, NamedTuple, Optional, Sequence

from ..._tf import frames
from ..decide import reasons
from ..types import Cause, Facts
from .origins import LayerCall


class Whereabouts(NamedTuple):
    """Where in the program an op is. A `Place` is the same in plain data."""

    line: frames.Line | None
    layers: Sequence[LayerCall] = ()
    """Innermost first."""
    scope: str = ""
    nesting: Sequence[str] = ()
    """The loops, branches and functions around it, innermost first."""


class OpRun:
    """One run of one op. The replays of a graph and of a tape each have their own kind."""

    type: str
    op: Hashable
    """The same for each run of the op."""
    turn = 0
    """How often the op had run before."""
    is_eager = False

    def is_backward(self) -> bool:
        raise NotImplementedError

    def forward_op(self) -> Hashable | None:
        """The op whose gradient this one is a part of."""
        raise NotImplementedError

    def whereabouts(self) -> Whereabouts:
        raise NotImplementedError


class Birth:
    """A value that is not finite, and that no other such value has caused.

    Attributes:
        cause: what is known of it at once. `causes.of` adds its place and what became of it.
        run: the op that made it. For a source, the op that stands for that, if any does.
        dropped_by: an op of the forward pass that took the bad values and gave finite ones.
    """

    def __init__(self, cause: Cause, run: OpRun | None) -> None:
        self.cause = cause
        self.run = run
        self.dropped_by: OpRun | None = None
        self.has_overflowed = isinstance(cause.reason, reasons.Overflow)
        self.may_be_a_mask = cause.facts.like_a_mask and not self.has_overflowed


class Lineage(NamedTuple):
    """The way from a birth to one bad value."""

    birth: Birth
    first_use: OpRun | None = None
    became_nan: tuple[OpRun, Optional[str]] | None = None
    """For a -Inf, which may be meant as a mask: the op that turned it to NaN, and why."""
    in_backward: OpRun | None = None
    """The first op of the backward pass that it spoiled."""
    times_zero: OpRun | None = None
    """The first op of the forward pass that multiplied all of it by 0, as if to mask it."""


class Clue(NamedTuple):
    """`kind` and `figures` are as in a `Hint`. `summed` is the `id` of what a sum was taken of."""

    kind: str
    run: OpRun
    figures: Sequence[float] = ()
    summed: int = 0


class Value(NamedTuple):
    """A tensor of the replay, and what is known of it."""

    tensor: Any
    """An eager tensor, a stand-in for a resource, or None if the replay could not compute it."""
    facts: Facts | None = None
    """Only a tensor of floats has them."""
    lineage: Lineage | None = None
    """Only a tensor that is not finite has one, or a list that holds such a tensor."""
    made_from: frozenset[str] | None = None
    """The names of the variables that it depends on, if it depends on no data besides."""
    clue: Clue | None = None


UNKNOWN = Value(None)
