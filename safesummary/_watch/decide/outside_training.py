"""Composes the `Finding` for a step with no update: validation, `evaluate` or `predict`."""

from __future__ import annotations

from typing import NamedTuple

from ..._core import tags
from ..._core.findings import NO_UPDATE, Finding
from ..types import Diagnosis
from . import wording

VALIDATION = "validation"
EVALUATE = "evaluate"
PREDICT = "predict"


class Occasion(NamedTuple):
    """One call of Keras that has met a bad batch.

    Attributes:
        where: one of the three above.
        batch: which of the call's batches that was, counting from 1.
        epoch: that of a running `fit`, as its progress bar counts it.
        updates: how many the model's optimizer had made by then.
    """

    where: str
    batch: int
    epoch: int | None = None
    updates: int = 0


def finding(occasion: Occasion, diagnosis: Diagnosis) -> Finding:
    lines = [_headline(occasion), *wording.explain_without_update(diagnosis), NO_UPDATE]
    text = "\n  ".join(map(tags.printable, lines))
    found = Finding(occasion.updates, occasion.epoch, None, *wording.culprit(diagnosis), text)
    found.inputs = diagnosis.sources.inputs
    found.where = occasion.where
    return found


def _headline(occasion: Occasion) -> str:
    during = f" in epoch {occasion.epoch}" if occasion.epoch else ""
    if occasion.where == PREDICT:
        return f"predict gives NaN{during}, first in its batch {occasion.batch}."
    if occasion.where == VALIDATION:
        return f"the validation loss{during} is not finite, from its batch {occasion.batch} on."
    return f"the loss of evaluate{during} is not finite, from its batch {occasion.batch} on."
