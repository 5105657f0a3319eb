"""Composes a `Finding` from a diagnosis and from what an optimizer's earlier updates showed."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ..._core import blowup, findings, tags
from ..._core.findings import APPLIED, PARTLY_UNDONE, STOPPED, UNDONE, Finding
from ..types import (
    GRADIENTS,
    LATE_STATE,
    LEAP,
    Aftermath,
    Description,
    Diagnosis,
    Position,
    Reading,
)
from . import samples, wording
from .history import History
from .phrases import paragraph, quoted
from .wording import Culprit

GOES_ON = ", and training goes on."
_AFTER_A_SPIKE = "The update was applied. Clip the gradients, or leave it out with --skip-spikes."


class Case(NamedTuple):
    """One bad update, and what is known about those before it.

    Attributes:
        previous: the last reading before it that this process has logged.
        first_weights: the norm of each weight before the first update that was watched.
        skipped: how many updates were skipped, by us or by loss scaling, up to and with this one.
        top_scale: the highest loss scale so far.
        spoiled_by_others: by identity, the weights that another optimizer has left not finite,
            each with the number of that update.
        is_one_of_several: whether the program has other optimizers.
        aftermath: how things stand now, if it was skipped.
        bad_samples: sentences on where the arrays that `fit` was given are not finite.
    """

    description: Description
    reading: Reading
    history: History
    position: Position | None = None
    previous: Reading | None = None
    first_weights: np.ndarray | None = None
    skipped: int = 0
    top_scale: float = 0.0
    spoiled_by_others: Mapping[int, int] = {}
    is_one_of_several: bool = False
    aftermath: Aftermath = Aftermath()
    bad_samples: Sequence[str] = ()


def of_step(case: Case, diagnosis: Diagnosis) -> Finding:
    """The finding for an update whose loss, gradients, state or learning rate were not finite."""
    diagnosis = _with_class_weight(diagnosis, case.position)
    culprit = wording.culprit(diagnosis)
    lines = list(wording.explain(diagnosis, case.description, case.reading))
    cause = diagnosis.cause
    if not math.isfinite(case.reading.rate):
        culprit = culprit._replace(origin="optimizer", name=culprit.name or "learning rate")
    elif cause and cause.kind == "variable" and culprit.name:
        lines += _since_when(case, diagnosis, culprit.name)
    elif culprit.origin not in ("batch", "weights"):
        lines += _lead_up(case, diagnosis)
    if culprit.origin == "batch":
        lines += case.bad_samples
    return _finding(case, culprit, lines, diagnosis)


def of_spike(case: Case, diagnosis: Diagnosis) -> Finding:
    """The warning for an update whose gradients were finite but huge."""
    lines = list(wording.huge_gradients(case.description, case.reading))
    # Without a loss, the step's inputs are gradients that were computed elsewhere.
    extreme = samples.extreme(diagnosis.sources.batch) if case.description.has_loss else None
    lines += extreme[1:] if extreme else ()
    lines += () if case.reading.skipped else [_AFTER_A_SPIKE]
    culprit = Culprit("batch", extreme[0]) if extreme else Culprit()
    finding = _finding(case, culprit, lines, diagnosis)
    return dataclasses.replace(finding, kind=findings.SPIKE)


def of_weights(case: Case) -> Finding:
    """The finding for an update that was finite, and yet left weights that are not."""
    description = case.description
    index = int(np.argmin(np.isfinite(case.reading.weights)))
    name = description.names[index]
    lines = list(wording.spoiled_by_optimizer(description, case.reading))
    if description.has_other_workers:
        return _finding(case, Culprit(), lines, Diagnosis())
    if case.history.has_grown():
        lines += case.history.sentences()
    lines += case.history.about_the_spike()
    return _finding(case, Culprit("optimizer", name), lines, Diagnosis())


def of_update_by_hand(description: Description, reading: Reading, diagnosis: Diagnosis) -> Finding:
    """The finding for bad gradients that reached the weights, though no optimizer took them."""
    lines = [
        *wording.explain(diagnosis, description, reading),
        "No optimizer applied these gradients, but the weights then held NaN or Inf.",
        "So watch counts each computation of gradients as an update.",
    ]
    case = Case(description, reading, History())
    return _finding(case, wording.culprit(diagnosis), lines, diagnosis)


def cause_of(case: Case, finding: Finding) -> Hashable:
    """What two findings share if they have one cause. Huge weights overflow now here, now there."""
    is_from_an_op = finding.origin in ("forward", "backward", "unknown")
    if finding.kind == findings.NOT_FINITE and is_from_an_op and case.history.has_blown_up():
        return "blown up"
    return findings.cause_of(finding)


def of_leftovers(number: int, names: Sequence[str]) -> Finding:
    text = tags.printable(f"after a skip, {_left_spoiled(names)}.")
    return Finding(number, culprit=names[0], text=text, outcome=PARTLY_UNDONE, left=tuple(names))


def of_another_workers_skip(number: int) -> Finding:
    text = f"update {number} is finite here, so {wording.ELSEWHERE}."
    return Finding(number, text=f"{text}\n  The update was skipped{GOES_ON}", outcome=UNDONE)


def of_blow_up(case: Case) -> Finding:
    opening = (
        f"training has been blowing up for {blowup.SUSTAINED} updates, "
        f"though update {case.reading.number} is still finite."
    )
    text = paragraph([opening, *case.history.sentences(), *case.history.about_the_spike()])
    epoch, batch = case.position[:2] if case.position else (None, None)
    return Finding(case.reading.number, epoch, batch, text=text, kind=findings.BLOW_UP)


def _left_spoiled(names: Sequence[str]) -> str:
    return f"NaN or Inf is still in {quoted(names)}"


def _outcome(case: Case, culprit: Culprit, diagnosis: Diagnosis) -> tuple[str, tuple[str, ...]]:
    """What became of the step, and what it has left. This claims nothing that was not checked."""
    if not case.reading.skipped:
        return APPLIED, ()
    if case.description.options.bad_update == "stop":
        return STOPPED, ()
    is_held = diagnosis.cause is not None and diagnosis.cause.kind == "variable"
    held = [culprit.name] if is_held and culprit.name else []
    left = tuple(dict.fromkeys([*case.aftermath.spoiled, *held]))
    return (UNDONE if case.aftermath.is_known and not left else PARTLY_UNDONE), left


def _tell_outcome(case: Case, diagnosis: Diagnosis, outcome: str, left: Sequence[str]) -> str:
    done = "The update was not applied" if outcome == STOPPED else "The update was skipped"
    if case.description.stage == GRADIENTS:
        done = "That batch was left out of the update"
    elif case.description.keeps_update:
        done = "What else the step wrote was put back"
    if outcome == STOPPED:
        return f"{done}, and training stops."
    if left:
        return f"{done}, but {_left_spoiled(left)}."
    if outcome == PARTLY_UNDONE:
        return "Watch tried to skip the step, but may have left a part: see the warning above."
    if case.history.has_blown_up() and diagnosis.cause and diagnosis.cause.is_overflow:
        return f"{done}, but that cannot cure weights that have blown up."
    if case.aftermath.has_own_check:
        return f"{done}, but the step has a check of its own that raises if it meets NaN or Inf."
    return done + GOES_ON


def _with_class_weight(diagnosis: Diagnosis, position: Position | None) -> Diagnosis:
    """Keras hands the step a `class_weight` as its `sample_weight`."""
    cause = diagnosis.cause
    if position and position.has_class_weight and cause and cause.name == "sample_weight":
        return diagnosis._replace(cause=cause._replace(name="class_weight"))
    return diagnosis


def _lead_up(case: Case, diagnosis: Diagnosis) -> Iterator[str]:
    cause = diagnosis.cause
    has_grown = case.history.has_grown()
    large = []
    if has_grown or (cause and cause.is_overflow):
        large = list(wording.large_inputs(diagnosis.sources))[:3]
    if case.position and case.position.has_class_weight:
        large = [re.sub("^sample_weight", "class_weight", line) for line in large]
    yield from large
    has_leapt = cause is not None and any(hint.kind == LEAP for hint in cause.hints)
    now = (case.reading.number, case.reading.rate) if case.description.has_rate else None
    # A slow and healthy growth has nothing to do with a log(0).
    if cause is None or cause.is_overflow or case.history.has_blown_up():
        yield from case.history.sentences(now, has_other_cause=bool(large) or has_leapt)
    if has_grown:
        yield from wording.float16_epsilon(case.description)
    yield from case.history.about_the_spike()


def _since_when(case: Case, diagnosis: Diagnosis, name: str) -> Iterator[str]:
    """What is known of the past of a variable that was already bad."""
    description = case.description
    previous = case.previous
    identities = [key for key, (held, _) in diagnosis.sources.variables.items() if held == name]
    updates = [case.spoiled_by_others[key] for key in identities if key in case.spoiled_by_others]
    checked_weights = [
        weight for weight, whole in zip(description.names, description.whole) if whole
    ]
    is_checked = name in description.state_names or name in checked_weights
    if updates:
        culprit = f"update {updates[0]} of another optimizer"
        yield f"It was spoiled by {culprit}, which has a finding of its own."
    elif previous is None:
        yield "Watch saw no update before this one: it was initialized, loaded or assigned so."
    elif is_checked and np.isfinite([*previous.weights, *previous.state]).all():
        yield f"It was finite after update {previous.number}, so something else changed it since:"
        yield "look for an assignment, a callback, or weights that were loaded."
    elif name not in description.names:
        yield "This optimizer does not train it: it was loaded so, or something else writes to it."


def _finding(case: Case, culprit: Culprit, lines: list[str], diagnosis: Diagnosis) -> Finding:
    number = case.reading.number
    epoch, batch = case.position[:2] if case.position else (None, None)
    outcome, left = _outcome(case, culprit, diagnosis)
    if outcome != APPLIED and case.description.keeps_update:
        lines.append("The update itself was finite, and has been applied.")
    if outcome != APPLIED:
        lines.append(_tell_outcome(case, diagnosis, outcome, left))
    text = paragraph([_headline(case), *lines])
    inputs = diagnosis.sources.inputs
    return Finding(number, epoch, batch, *culprit, text, outcome=outcome, left=left, inputs=inputs)


def _headline(case: Case) -> str:
    reading = case.reading
    update = _name_of_update(case)
    if reading.is_too_large:
        return f"{update} has gradients that are finite, but too large for its optimizer."
    if reading.spikes:
        return f"{update} has a spike in its gradients."
    if case.description.stage == GRADIENTS:
        return f"a batch for {update} is not finite."
    if case.description.stage == LATE_STATE:
        return f"the step of {update} wrote values that are not finite."
    if case.description.is_scaled:
        if not math.isfinite(reading.loss):
            return f"{update} has a loss that is not finite, which no loss scale can mend."
        has_overflowed = reading.bad and np.isfinite([reading.rate, *reading.state]).all()
        if has_overflowed and reading.scale > 1:
            return f"{update} overflowed, and Keras' loss scaling looks only at the first replica."
        if has_overflowed:
            return (
                f"loss scaling is not recovering: by {update} it has skipped {case.skipped} "
                f"updates, and its scale has fallen from {case.top_scale:g} to {reading.scale:.3g}."
            )
    if case.skipped > reading.skipped:
        return f"{update} is not finite."
    return f"{update} is the first that is not finite."


def _name_of_update(case: Case) -> str:
    description = case.description
    details = []
    if case.position:
        details.append(f"epoch {case.position.epoch}, batch {case.position.batch}")
    if description.replica:
        details.append(f"replica {description.replica}")
    if case.is_one_of_several and description.optimizer:
        details.append(f"of the {description.optimizer} that trains '{description.names[0]}'")
    name = f"update {case.reading.number}"
    return f"{name} ({', '.join(details)})" if details else name
