"""What watch writes down for the report, as JSON. This is a part of the log's format.

An *attempt* is one `fit`, or else what one writer saw of training until it was closed. Its records
are a `Start`, any number of `Told` and `Counts`, and an `End` unless the process was killed.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NamedTuple, Union

from .findings import Finding

TAG = "watch/record"
PLUGIN = "safesummary"
"""TensorBoard shows nothing of a plugin that it does not know."""

# How an attempt can end.
FINISHED = "finished"
STOPPED = "stopped"
FAILED = "failed"


class Start(NamedTuple):
    """How an attempt began.

    Attributes:
        update: the number of its first update.
        epoch, epochs: the epoch in which `fit` made that, and the last that it was asked for.
        continues: whether it trains on where this process left off in the same directory.
        is_first_worker: False if another worker makes the same updates.
    """

    update: int = 1
    epoch: int | None = None
    epochs: int | None = None
    continues: bool = False
    is_first_worker: bool = True


class Counts(NamedTuple):
    """How far an attempt has got. Each takes the place of those before it.

    Attributes:
        updates: how many it has made, with the skipped ones.
        skipped: how many were not applied, whether by `bad_update` or by loss scaling.
        update, epoch, loss: those of the latest.
        in_a_row: how many of the latest were skipped by `bad_update`.
        is_finite: whether the latest gradients and weights were, or None if that is not known.
        blown_up_at: the time at which the weights began to blow up, if they have not come back.
        is_set_back: whether the loss is still far above what it was before a warning.
    """

    updates: int = 0
    skipped: int = 0
    update: int = 0
    epoch: int | None = None
    loss: float | None = None
    in_a_row: int = 0
    is_finite: bool | None = None
    blown_up_at: float | None = None
    is_set_back: bool = False


class Told(NamedTuple):
    """A finding or a warning. It `is_elsewhere` if only another worker can know the cause."""

    finding: Finding
    is_elsewhere: bool = False


class End(NamedTuple):
    """`text` is our reason for a stop, or the class of the error."""

    how: str = FINISHED
    text: str = ""


Content = Union[Start, Counts, Told, End]
_KINDS: dict[str, Any] = {"start": Start, "counts": Counts, "told": Told, "end": End}
_FINDING = [field.name for field in dataclasses.fields(Finding) if field.name != "inputs"]


class Entry(NamedTuple):
    """One record. A finding that belongs to no attempt has "" for that."""

    attempt: str
    time: float
    content: Content


def encode(attempt: str, content: Content) -> str:
    fields: dict[str, Any] = content._asdict()
    if isinstance(content, Told):
        fields["finding"] = {name: getattr(content.finding, name) for name in _FINDING}
    kind = next(name for name, kind in _KINDS.items() if isinstance(content, kind))
    return json.dumps({"record": kind, "attempt": attempt, **fields})


def decode(text: bytes, time: float) -> Entry | None:
    """None for a kind of record that a later release has added. New fields are passed over."""
    fields = json.loads(text)
    kind = _KINDS.get(fields["record"])
    if kind is Told:
        found = fields["finding"]
        known = {name: found[name] for name in _FINDING if name in found}
        fields["finding"] = Finding(**{**known, "left": tuple(found["left"])})
    if kind is None:
        return None
    content = kind(**{name: fields[name] for name in kind._fields if name in fields})
    return Entry(fields["attempt"], time, content)
