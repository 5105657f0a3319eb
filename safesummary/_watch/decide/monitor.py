"""Decides what each reading of one optimizer means. It logs nothing, and calls nothing back."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._core import blowup, tags
from ..._core.findings import ELSEWHERE, SKIPPED
from ..types import Description, Position, Reading, total_norm
from .findings import Case
from .history import History, Point

MOST_SKIPS = 20
"""`bad_update="skip"` stops a run once it has skipped this many updates in a row."""


class Decision(NamedTuple):
    """What is to be done about one reading.

    Attributes:
        scalars: what to log, by the last part of its tag.
        loss: if it is not None, `stop_after` is to count this, although it is not logged.
        case: the update that is now to get a finding. It may be that of an earlier reading.
        needs_replay: whether that update has set evidence aside, from which to diagnose it.
        notice: a finding in all but name, for a worker that skipped because another one did.
        warning: a message for the terminal.
    """

    scalars: dict[str, float]
    loss: float | None = None
    case: Case | None = None
    needs_replay: bool = False
    notice: str | None = None
    warning: str | None = None


class _Skips:
    """Counts the updates that were not applied, whether `bad_update` or loss scaling chose so."""

    def __init__(self) -> None:
        self.total = 0
        self.in_a_row = 0
        self.top_scale = 0.0

    def add(self, description: Description, reading: Reading) -> None:
        has_overflowed = description.is_scaled and not math.isfinite(reading.norm)
        self.total += reading.skipped or has_overflowed
        self.in_a_row = self.in_a_row + 1 if reading.skipped else 0
        self.top_scale = max(self.top_scale, reading.scale)


class _Inquiry:
    """Picks the one update that gets a finding.

    Attributes:
        is_closed: whether it has been picked.
        wants_evidence: whether the check is to be armed again, for its next bad update.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self.wants_evidence = False
        self._spoiled: Case | None = None
        """The first update that left bad weights, while another replica may yet tell why."""

    def is_concerned(self, reading: Reading) -> bool:
        is_suspect = reading.bad or reading.has_spoiled_weights or self._spoiled is not None
        return is_suspect and not self.is_closed

    def consider(self, case: Case) -> Case | None:
        reading = case.reading
        is_current = self._spoiled is None or self._spoiled.reading.number >= reading.number
        if reading.alarm and is_current:
            return self._close(case)
        if reading.bad and self._spoiled is None:
            self.wants_evidence = True  # the step that raised the alarm has failed, unread
            return None
        self._spoiled = self._spoiled or case
        if case.description.local_replicas > 1 and is_current:
            return None
        return self._close(self._spoiled)

    def _close(self, case: Case) -> Case:
        self.is_closed = True
        self.wants_evidence = False
        self._spoiled = None
        return case


class Monitor:
    """Follows the readings of one optimizer.

    Attributes:
        first_weights: the norm of each weight before the first update, once `begin` has had them.
        previous: the latest reading of the first replica.
        spoiled: by identity, the weights that are not finite, with the update that left them so.
        stop_reason: why `bad_update` ends the run, or "" while it does not.
    """

    def __init__(self) -> None:
        self.first_weights: np.ndarray | None = None
        self.previous: Reading | None = None
        self.spoiled: dict[int, int] = {}
        self.stop_reason = ""
        self._history = History()
        self._has_warned = False
        self._skips = _Skips()
        self._inquiry = _Inquiry()

    def begin(self, description: Description, first_weights: np.ndarray) -> None:
        self.first_weights = first_weights
        size = total_norm(first_weights[list(description.whole)])
        self._history.initial = size if math.isfinite(size) else None

    def observe(
        self, description: Description, reading: Reading, position: Position | None = None
    ) -> Decision:
        """Takes the reading of any replica. Only the first one's is counted and logged."""
        if description.leads:
            self._skips.add(description, reading)
        case = None
        if self._inquiry.is_concerned(reading):
            case = self._inquiry.consider(self._case(description, reading, position))
        needs_replay = case is not None and case.reading.alarm
        if not description.leads:
            return Decision({}, case=case, needs_replay=needs_replay)
        self._remember(description, reading)
        self.stop_reason = self.stop_reason or self._reason_to_stop(description, reading)
        # After a finding the loss counts too, because it can stay Inf with finite gradients.
        counts_loss = self._inquiry.is_closed and description.has_loss and not reading.skipped
        return Decision(
            scalars=self._scalars(description, reading),
            loss=reading.loss if counts_loss else None,
            case=case,
            needs_replay=needs_replay,
            notice=self._notice(description, reading),
            warning=self._warning(reading),
        )

    def wants_rearming(self) -> bool:
        return bool(self.stop_reason) or self._inquiry.wants_evidence

    def rearm(self) -> str:
        """Notes that the next bad update will raise the alarm. Hands over the `stop_reason`."""
        reason = self.stop_reason
        self.stop_reason = ""
        self._inquiry = _Inquiry()
        if reason:
            self._skips.in_a_row = 0
        return reason

    def logs_gradients(self, reading: Reading) -> bool:
        """False for a skipped update, which is only counted, whoever has skipped it."""
        return not reading.skipped and (self._inquiry.is_closed or math.isfinite(reading.norm))

    def _case(self, description: Description, reading: Reading, position: Position | None) -> Case:
        is_earlier = self.previous is not None and self.previous.number < reading.number
        return Case(
            description=description,
            reading=reading,
            history=self._history,
            position=position,
            previous=self.previous if is_earlier else None,
            first_weights=self.first_weights,
            skipped=self._skips.total,
            top_scale=self._skips.top_scale,
        )

    def _remember(self, description: Description, reading: Reading) -> None:
        self.previous = reading
        if reading.has_spoiled_weights:
            for identities, norm in zip(description.identities, reading.weights):
                for identity in () if math.isfinite(norm) else identities:
                    self.spoiled.setdefault(identity, reading.number)
            return
        self.spoiled = {}
        if not (reading.skipped or reading.bad) and math.isfinite(reading.norm):
            rate = reading.rate if description.has_rate else None
            size = total_norm(reading.weights[list(description.whole)])
            self._history.add(Point(reading.number, reading.norm, size, rate))

    def _reason_to_stop(self, description: Description, reading: Reading) -> str:
        mode = description.options.bad_update
        in_a_row = self._skips.in_a_row
        if mode == "stop" and reading.skipped:
            return f"update {reading.number} was not finite, and was not applied."
        if mode != "apply" and reading.has_spoiled_weights:
            return f"after update {reading.number} the weights themselves are not finite."
        if in_a_row == MOST_SKIPS - 1 and self._skips.total > in_a_row:
            self._inquiry.wants_evidence = True  # the finding was about an earlier skip
        elif in_a_row >= MOST_SKIPS and not self._inquiry.wants_evidence:
            return (
                f"the last {in_a_row} updates were all skipped. Skipping cannot help where "
                "the weights have blown up, or where every batch is bad."
            )
        return ""

    def _scalars(self, description: Description, reading: Reading) -> dict[str, float]:
        scalars = {"gradient_norm": reading.norm} if self.logs_gradients(reading) else {}
        scalars["weight_norm"] = total_norm(reading.weights)
        if description.is_scaled:
            scalars["loss_scale"] = reading.scale
        if description.is_scaled or description.options.bad_update != "apply":
            scalars["skipped_updates"] = self._skips.total
        return scalars

    def _notice(self, description: Description, reading: Reading) -> str | None:
        is_first_skip = reading.skipped and self._skips.total == 1
        is_for_another = description.has_other_workers and not reading.bad
        if is_first_skip and is_for_another and description.options.bad_update == "skip":
            return f"update {reading.number} is finite here, so {ELSEWHERE}.\n  {SKIPPED}"
        return None

    def _warning(self, reading: Reading) -> str | None:
        points = self._history.points
        is_new_point = bool(points) and points[-1].number == reading.number
        if self._has_warned or self._inquiry.is_closed or not is_new_point:
            return None
        if not self._history.is_sustained():
            return None
        self._has_warned = True
        opening = (
            f"training has been blowing up for {blowup.SUSTAINED} updates, "
            f"though update {reading.number} is still finite."
        )
        return "\n  ".join(map(tags.printable, [opening, *self._history.sentences()]))
