"""What `watch` finds. It needs no TensorFlow, so a finding can be pickled and read anywhere."""

from __future__ import annotations

import sys
from typing import Any, Mapping, NamedTuple

# The report tells from these sentences what became of a run. So they are a part of the log's
# format, and must stay as they are.
GOES_ON = ", and training goes on."
STILL_HOLDS = "NaN or Inf is still in "
BLOWN_UP = "The weights had blown up"
OUTSIDE_TRAINING = {
    "validation": "the validation loss",
    "evaluate": "the loss of evaluate",
    "predict": "predict gives NaN",
}
"""How a finding begins, by its `where`."""
STOPS = ", and training stops."
STOPPING = "stopping: "
ELSEWHERE = "see the findings of the other workers"

KEPT_BYTES = 32 << 20
"""Besides the first and the latest finding, only the latest few keep their batch, up to this."""


class _Fields(NamedTuple):
    update: int
    epoch: int | None
    batch: int | None
    origin: str
    culprit: str | None
    layer: str | None
    file: str | None
    line: int | None
    text: str


class Finding(_Fields):
    """Where an update, a validation loss or a prediction that was not finite came from.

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
        inputs: the step's batch as NumPy arrays, in the structure that the step was given, or
            None. It is no field, so a finding unpacks as the nine above.
        where: "training", "validation", "evaluate" or "predict". It is no field either.
    """

    inputs: Any = None
    where: str = "training"

    def with_text(self, text: str) -> Finding:
        changed = self._replace(text=text)
        vars(changed).update(vars(self))
        return changed


def within_budget(found: list[Finding]) -> list[Finding]:
    """The same findings, some as copies without `inputs`. The program may hold the originals."""
    kept = list(found)
    room = KEPT_BYTES
    for index in reversed(range(1, len(found) - 1)):
        if found[index].inputs is not None:
            room -= _size_in_bytes(found[index].inputs)
            if room < 0:
                kept[index] = found[index].with_text(found[index].text)
                kept[index].inputs = None
    return kept


def _size_in_bytes(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        return sum(map(_size_in_bytes, inputs.values()))
    if isinstance(inputs, (list, tuple)):
        return sum(map(_size_in_bytes, inputs))
    if getattr(inputs, "dtype", None) == "O":
        return sum(map(sys.getsizeof, inputs.flat))
    return getattr(inputs, "nbytes", 0)
