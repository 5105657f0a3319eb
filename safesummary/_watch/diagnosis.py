"""Follows NaN and Inf back from the loss or a gradient to where they began."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._tf import graphs
from .._tf.types import Op, Tensor
from . import notes, replay
from .check import Reading, Update
from .plan import FEEDS, WEIGHT_READS, Plan
from .replay import Facts

_ITERATORS = ("IteratorGetNext", "OptionalGetValue", "QueueDequeue", "MultiDeviceIteratorGet")


class Diagnosis(NamedTuple):
    origin: str
    """As in a `Finding`."""
    trail: list[Tensor]
    """The tensors that were not finite, from the first to the loss or a gradient."""
    facts: dict[str, Facts]
    sources: list[Tensor]
    obstacle: str | None = None
    """Why the origin is unknown."""


def _unknown(obstacle: str) -> Diagnosis:
    return Diagnosis("unknown", [], {}, [], obstacle)


EAGER = _unknown("The step ran eagerly. To name the op, run it in a tf.function.")


def diagnose(
    update: Update, reading: Reading, plan: Plan, given: dict[str, np.ndarray]
) -> Diagnosis:
    facts, problem = replay.run(plan, given)
    seen = [*([] if update.loss is None else [reading.loss]), *reading.norms]
    suspects = [(t, value) for t, value in zip(update.targets, seen) if not np.isfinite(value)]
    for target, value in suspects:  # one that came straight out of a function was not replayed
        facts.setdefault(target.name, replay.describe(value))
    bad = [target for target, _ in suspects if facts[target.name].bad]
    if not bad:
        return _unknown("Run again op by op, the step was finite, so the op cannot be named.")

    graph, pure = bad[0].graph, set(plan.pure)
    order = {op: index for index, op in enumerate(graph.get_operations())}
    names = notes.input_names(graph)
    trail = [min(bad, key=lambda target: order[target.op])]
    while trail[0].name not in names and not facts[trail[0].name].own_fault:
        causes = [each for each in known_inputs(trail[0].op, facts) if facts[each.name].bad]
        if trail[0].op not in pure:  # there is no telling what it does with a mask
            causes = [each for each in causes if not facts[each.name].like_a_mask]
        if not causes or (trail[0].op in pure and trail[0].name in given):  # a Session was fed it
            break
        trail.insert(0, max(causes, key=lambda each: _gravity(facts[each.name])))

    op = trail[0].op
    if is_batch(trail[0]) and len(trail) > 1:
        return Diagnosis("batch", trail, facts, plan.sources)
    if op.type in WEIGHT_READS:
        return Diagnosis("weights", trail, facts, plan.sources)
    if is_batch(trail[0]) or not (plan.pure or plan.sources or graphs.has_body(op)):
        return _unknown("They were made elsewhere. To name the op, apply them in that function.")
    if problem and any(each.name not in facts for each in op.inputs):
        return _unknown(f"The step could not be run again: {problem}.")
    return Diagnosis("backward" if notes.is_backward(op) else "forward", trail, facts, plan.sources)


def is_batch(tensor: Tensor) -> bool:
    op = tensor.op
    named = tensor.name in notes.input_names(op.graph)
    return named or op.type in FEEDS or op.type.startswith(_ITERATORS)


def known_inputs(op: Op, facts: dict[str, Facts]) -> list[Tensor]:
    """The inputs of `op`, or in the place of one that was not seen, what it was made from."""
    found, visited, pending = {}, {op}, list(op.inputs)
    for tensor in pending:
        if tensor.name in facts:
            found[tensor.name] = tensor
        elif tensor.op not in visited:
            visited.add(tensor.op)
            pending += list(tensor.op.inputs)
    return list(found.values())


def _gravity(facts: Facts) -> tuple[bool, ...]:
    """Among several bad inputs, a constant -Inf is the likeliest to be meant."""
    return facts.nan, facts.posinf, not facts.constant
