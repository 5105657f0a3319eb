"""From a replay to where the NaN or Inf of one update began."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple

import numpy as np

from .._tf import eagerly, graphs, tf, unobserved
from .._tf.types import Tensor
from . import provenance
from .check import Reading, Update
from .lineage import Lineage, Value
from .replay import Replay
from .replay_plan import ITERATORS, ReplayPlan

RATE, LOSS, STATE, GRADIENT = "rate", "loss", "state", "gradient"


class Suspect(NamedTuple):
    """A checked tensor that was not finite."""

    kind: str
    tensor: Tensor


class Sources(NamedTuple):
    """What a step started from."""

    inputs: Any = None
    """The batch, in the structure that the step was given."""
    batch: Mapping[str, np.ndarray] = {}
    """The same by name."""
    variables: Mapping[int, tuple[str, np.ndarray]] = {}
    """By identity, each with its name."""


class Diagnosis(NamedTuple):
    sources: Sources = Sources()
    replay: Replay | None = None
    suspect: str | None = None
    """The kind of checked tensor that `lineage` leads to."""
    lineage: Lineage | None = None
    obstacle: str | None = None
    """Why there is no lineage."""
    earlier_call: int = 0
    """If the gradients came from another call: which, of those since the previous update."""
    carrier: str | None = None
    """The variable that had kept the gradients of that call."""

    @property
    def is_from_elsewhere(self) -> bool:
        """Whether the gradients were bad when this step got them."""
        if self.lineage is None:
            return self.obstacle == ELSEWHERE.obstacle
        is_source = self.lineage.birth.kind in ("batch", "variable")
        return is_source and self.suspect == GRADIENT and self.lineage.in_backward is None


ELSEWHERE = Diagnosis(
    obstacle="They were already so when the optimizer got them, and watch did not see them made."
)


def diagnose(
    update: Update, reading: Reading, plan: ReplayPlan, given: Mapping[str, np.ndarray]
) -> Diagnosis:
    graph = update.gradients[0].graph
    found = [each for each in suspects(update, reading) if provenance.is_in(graph, each.tensor)]
    found.sort(key=lambda each: graphs.position(each.tensor.op) if each.kind == GRADIENT else -1)
    for as_xla_does in (False, True)[: 1 + plan.compiled]:
        replay = Replay(plan.compiled, as_xla_does)
        with eagerly(), unobserved(), tf.device(None):
            values = replay.run(plan, given, [each.tensor for each in found])
        pairs = ((each.kind, values.get(each.tensor.name)) for each in found)
        diagnosis = conclude(_sources(plan, given), replay, pairs)
        if diagnosis.lineage or replay.problem:
            break
    return diagnosis


def suspects(update: Update, reading: Reading) -> list[Suspect]:
    checked = [
        (RATE, update.rate, reading.rate),
        (LOSS, update.loss, reading.loss),
        *((STATE, tensor, norm) for (_, tensor), norm in zip(update.state, reading.state)),
        *((GRADIENT, tensor, norm) for tensor, norm in zip(update.gradients, reading.gradients)),
    ]
    return [Suspect(kind, tensor) for kind, tensor, seen in checked if not np.isfinite(seen)]


def conclude(
    sources: Sources, replay: Replay, replayed: Iterable[tuple[str, Value | None]]
) -> Diagnosis:
    """`replayed` has the kind of each suspect and its value in the replay, earliest first."""
    obstacle = "Run again op by op, the step was finite, so the op cannot be named."
    if replay.as_xla_does:
        obstacle += " It may be finite with jit_compile=False too."
    for kind, value in replayed:
        if value and value.lineage:
            return Diagnosis(sources, replay, kind, value.lineage)
        if value is None or value.tensor is None:
            problem = f": {replay.problem}" if replay.problem else ""
            obstacle = f"The step could not be run again{problem}."
    return Diagnosis(sources, replay, obstacle=obstacle)


def as_arrays(batch: Any, value_of: Callable[[Tensor], np.ndarray | None]) -> Any:
    """A sparse or ragged tensor becomes the list of its parts, and what is no data becomes None."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, tf.Tensor):
            return value_of(leaf)
        if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
            return list(map(value_of, tf.nest.flatten(leaf, expand_composites=True)))
        return leaf if isinstance(leaf, (np.ndarray, int, float, str)) else None

    return tf.nest.map_structure(convert, batch)


def _sources(plan: ReplayPlan, given: Mapping[str, np.ndarray]) -> Sources:
    held = [each for each in plan.sources if each.key in given]
    variables = {s.identity: (s.variable, given[s.key]) for s in reversed(held) if s.variable}
    if plan.input_names:
        batch = {name: given[key] for key, name in plan.input_names.items() if key in given}
        inputs = as_arrays(plan.batch, lambda tensor: given.get(tensor.name))
        return Sources(inputs, batch, variables)
    drawn = [s.key for s in held if s.tensor.op.type.startswith((*ITERATORS, "Placeholder"))]
    batch = {key: given[key] for key in drawn if key in given and given[key].dtype != object}
    return Sources(dict(batch), batch, variables)
