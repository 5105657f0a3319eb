"""What `watch` finds. It needs no TensorFlow, so a finding can be pickled and read anywhere."""

from __future__ import annotations

from typing import Any, NamedTuple

# The report tells from these sentences what became of a run.
SKIPPED = "The update was skipped, and training goes on. Later skips are only counted."
STOPPED = "The update was not applied, and training stops."
STOPPING = "stopping: "
ELSEWHERE = "see the findings of the other workers"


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
    """Where an optimizer's first update that was not finite came from.

    Attributes:
        update: its number, counting from 1.
        epoch: in Keras' `fit`, as the progress bar counts it. Otherwise None.
        batch: likewise.
        origin: "batch", "weights", "forward", "backward", "optimizer", or "unknown".
        culprit: the input, the weight or the type of the op; None if it is unknown.
        layer: the innermost Keras layer around that op, or None.
        file: with `line`, the user's own code that made the op, or None.
        line: see `file`.
        text: the whole message.
        inputs: the step's batch as NumPy arrays, in the structure that the step was given, or
            None. It is no field, so a finding unpacks as the nine above.
    """

    inputs: Any = None
