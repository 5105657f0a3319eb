"""Composes a `Finding` from a diagnosis and from what an optimizer's earlier updates showed."""

from __future__ import annotations

import math
import os
from typing import Iterator, NamedTuple

import numpy as np

from .._core import tags
from .._core.findings import SKIPPED, STOPPED, Finding
from . import saving, wording
from .check import Reading
from .description import Description
from .diagnosis import Diagnosis
from .history import History, Position


class Case(NamedTuple):
    """One bad update, and what is known about those before it."""

    description: Description
    reading: Reading
    position: Position | None
    history: History
    previous: Reading | None
    """The last reading before it that this process logged."""
    spoiled: dict[int, str]
    """By identity, the weights that another optimizer's update has spoiled, and which update."""
    scaling: tuple[int, float]
    """How many updates were skipped, and the highest loss scale."""
    is_logged: bool
    is_one_of_several: bool
    """Whether the program has other optimizers."""


def of_step(case: Case, diagnosis: Diagnosis) -> Finding:
    """For an update whose loss, gradients, state or learning rate were not finite."""
    culprit = wording.culprit(diagnosis)
    lines = list(wording.explain(diagnosis, case.description, case.reading))
    if not math.isfinite(case.reading.rate):
        culprit = culprit if culprit.name else wording.Culprit("optimizer", "learning rate")
        culprit = culprit._replace(origin="optimizer")
    elif diagnosis.lineage and diagnosis.lineage.birth.kind == "variable" and culprit.name:
        lines += _since_when(case, diagnosis, culprit.name)
    elif culprit.origin not in ("batch", "weights"):
        if case.history.has_grown() or wording.overflowed(diagnosis):
            lines += list(wording.large_inputs(diagnosis))[:3]
        now = case.reading.number, case.reading.rate
        lines += case.history.describe(now if case.description.has_rate else None)
        lines += wording.float16_epsilon(case.description) if case.history.has_grown() else ()
    return _finding(case, culprit, lines, diagnosis)


def of_weights(case: Case, initial: np.ndarray | None) -> Finding:
    """For an update that was finite, and yet left weights that are not."""
    description = case.description
    first = int(np.argmin(np.isfinite(case.reading.weights)))
    name = description.names[first]
    if case.previous is None and initial is not None and not math.isfinite(initial[first]):
        lines = [
            f"The variable '{name}' held NaN or Inf before any update that watch saw:",
            "it was initialized, loaded or assigned so. The loss and the gradients hide it.",
        ]
        return _finding(case, wording.Culprit("weights", name), lines, Diagnosis())
    lines = list(wording.spoiled_by_optimizer(description, case.reading))
    if description.has_other_workers:
        return _finding(case, wording.Culprit(), lines, Diagnosis())
    lines += case.history.describe() if case.history.has_grown() else ()
    return _finding(case, wording.Culprit("optimizer", name), lines, Diagnosis())


def of_update_by_hand(description: Description, reading: Reading, diagnosis: Diagnosis) -> Finding:
    """For bad gradients that no optimizer took, after which the weights were not finite."""
    case = Case(description, reading, None, History(), None, {}, (0, 0.0), False, False)
    lines = [
        *wording.explain(diagnosis, description, reading),
        "No optimizer applied these gradients, but the weights then held NaN or Inf.",
        "So watch counts each computation of gradients as an update.",
    ]
    return _finding(case, wording.culprit(diagnosis), lines, diagnosis)


def _since_when(case: Case, diagnosis: Diagnosis, name: str) -> Iterator[str]:
    description, previous = case.description, case.previous
    held = diagnosis.sources.variables.items()
    updates = [case.spoiled[key] for key, (each, _) in held if each == name and key in case.spoiled]
    is_checked = name in description.state_names or (
        name in description.names and description.whole[description.names.index(name)]
    )
    if updates:
        yield f"It was spoiled by {updates[0]}, which has a finding of its own."
    elif previous is None:
        yield "Watch saw no update before this one: it was initialized, loaded or assigned so."
    elif is_checked and np.isfinite([*previous.weights, *previous.state]).all():
        yield f"It was finite after update {previous.number}, so something else changed it since:"
        yield "look for an assignment, a callback, or weights that were loaded."
    elif name not in description.names:
        yield "This optimizer does not train it: it was loaded so, or something else writes to it."


def _finding(
    case: Case, culprit: wording.Culprit, lines: list[str], diagnosis: Diagnosis
) -> Finding:
    reading, (epoch, batch) = case.reading, case.position or (None, None)
    chosen = case.description.options
    if case.is_logged:
        epochs = f", and its epoch is step {epoch - 1}" if epoch else ""
        lines.append(
            f"In a log that counts from 0, this update is step {reading.number - 1}{epochs}."
        )
    if reading.skipped:
        lines.append(SKIPPED if chosen.bad_update == "skip" else STOPPED)
    text = "\n  ".join(map(tags.printable, [_headline(case), *lines]))
    if chosen.save_findings:
        text += saving.save(
            os.fspath(chosen.save_findings), reading.number, text, diagnosis.sources
        )
    finding = Finding(reading.number, epoch, batch, *culprit, text)
    finding.inputs = diagnosis.sources.inputs
    return finding


def _headline(case: Case) -> str:
    description, reading, position = case[:3]
    details = [f"epoch {position.epoch}, batch {position.batch}"] if position else []
    details += [f"replica {description.replica}"] if description.replica else []
    if case.is_one_of_several:
        details.append(f"of the {description.optimizer} that trains '{description.names[0]}'")
    update = f"update {reading.number}" + (f" ({', '.join(details)})" if details else "")
    skipped, top_scale = case.scaling
    if description.scaled and not math.isfinite(reading.loss):
        return f"{update} has a loss that is not finite, which no loss scale can mend."
    if description.scaled and reading.bad and np.isfinite([reading.rate, *reading.state]).all():
        if reading.scale > 1:
            return f"{update} overflowed, and Keras' loss scaling looks only at the first replica."
        return (
            f"loss scaling is not recovering: by {update} it has skipped {skipped} updates, "
            f"and its scale has fallen from {top_scale:g} to {reading.scale:.3g}."
        )
    return f"{update} is {'not' if skipped > reading.skipped else 'the first that is not'} finite."
