"""Composes the `Finding` for a step with no update: validation, `evaluate` or `predict`."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.findings import Finding
from ..types import Diagnosis
from . import phrases, wording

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
    text = phrases.paragraph([_headline(occasion), *wording.explain_without_update(diagnosis)])
    culprit = wording.culprit(diagnosis)
    inputs = diagnosis.sources.inputs
    updates = occasion.updates
    return Finding(updates, occasion.epoch, None, *culprit, text, occasion.where, inputs=inputs)


def _headline(occasion: Occasion) -> str:
    epoch = f" in epoch {occasion.epoch}" if occasion.epoch else ""
    opening = {
        VALIDATION: f"the validation loss{epoch} is not finite",
        EVALUATE: f"the loss of evaluate{epoch} is not finite",
        PREDICT: f"predict gives NaN{epoch}",
    }
    return f"{opening[occasion.where]}, first in its batch {occasion.batch}."
