"""What `watch` finds. It needs no TensorFlow, so a finding can be pickled and read anywhere."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, Mapping

# The kinds of finding. All but the first are warnings.
NOT_FINITE = "not finite"
SPIKE = "spike"
BLOW_UP = "blow-up"

# What became of the step.
APPLIED = "applied"
UNDONE = "undone"
PARTLY_UNDONE = "partly undone"
STOPPED = "stopped"

TRAINING = "training"

KEPT_BYTES = 32 << 20
"""Besides the first and the latest finding, only the latest few keep their batch, up to this."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """What watch has found about one update, validation loss or prediction.

    Attributes:
        update: its number, counting from 1. Outside training, that of the last one before it.
        epoch: in Keras' `fit`, as the progress bar counts it. Otherwise None.
        batch: likewise. Outside training it is None.
        origin: "batch", "weights", "forward", "backward", "optimizer", or "unknown".
        culprit: the input, the weight or the type of the op; None if it is unknown.
        layer: the innermost Keras layer around that op, or None.
        file: with `line`, the user's own code that made the op, or None.
        line: see `file`.
        text: the whole message.
        where: "training", "validation", "evaluate" or "predict".
        kind: "not finite", or for a warning "spike" or "blow-up".
        outcome: "applied", "undone", "partly undone" or "stopped".
        left: the variables that still hold NaN or Inf although the step was undone.
        inputs: the step's batch as NumPy arrays, in the structure that the step was given, or
            None. It may be large or personal, so it is not printed.
    """

    update: int
    epoch: int | None = None
    batch: int | None = None
    origin: str = "unknown"
    culprit: str | None = None
    layer: str | None = None
    file: str | None = None
    line: int | None = None
    text: str = ""
    where: str = TRAINING
    kind: str = NOT_FINITE
    outcome: str = APPLIED
    left: tuple[str, ...] = ()
    inputs: Any = dataclasses.field(default=None, repr=False, compare=False)


def cause_of(finding: Finding) -> tuple[object, ...]:
    """What two findings share if they have one cause."""
    place = finding.layer, finding.file, finding.line
    return (finding.where, finding.kind, finding.origin, finding.culprit, *place)


def within_budget(found: list[Finding]) -> list[Finding]:
    """The same findings, some as copies without `inputs`. The program may hold the originals."""
    kept = list(found)
    room = KEPT_BYTES
    for index in reversed(range(1, len(found) - 1)):
        if found[index].inputs is not None:
            room -= _size_in_bytes(found[index].inputs)
            if room < 0:
                kept[index] = dataclasses.replace(found[index], inputs=None)
    return kept


def _size_in_bytes(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        return sum(map(_size_in_bytes, inputs.values()))
    if isinstance(inputs, (list, tuple)):
        return sum(map(_size_in_bytes, inputs))
    if getattr(inputs, "dtype", None) == "O":
        return sum(map(sys.getsizeof, inputs.flat))
    return getattr(inputs, "nbytes", 0)
