"""Decides what each reading of one optimizer means. It logs nothing, and calls nothing back."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np

from ..._core import blowup, tags
from ..._core.findings import Finding
from ..._core.records import Counts
from ..types import GRADIENTS, UPDATE, Description, Position, Reading, total_norm
from . import findings
from .findings import Case
from .history import History, Point
from .phrases import quoted
from .skips import Causes, Skips

LONG_ROW = 20
"""After so many skips in a row, `bad_update="skip"` stops the run if waiting cannot help."""
MOST_SKIPS = 1000
"""After so many it stops in any case."""


class Decision(NamedTuple):
    """What is to be done about one reading.

    Attributes:
        scalars: what to log, by the last part of its tag.
        loss: if it is not None, `stop_after` is to count this, although it is not logged.
        case: the update that is now to get a finding. It may be that of an earlier reading.
        needs_replay: whether that update has set evidence aside, from which to diagnose it.
        notice: for a worker that skipped because another one did.
        spike: the first update that was applied with one.
        blow_up: the warning of one.
        is_lost: whether the reading counts as one more update that was not applied.
        warning: a message for the terminal.
    """

    scalars: dict[str, float]
    loss: float | None = None
    case: Case | None = None
    needs_replay: bool = False
    notice: Finding | None = None
    spike: Case | None = None
    blow_up: Finding | None = None
    is_lost: bool = False
    warning: str | None = None


class Course(NamedTuple):
    """How far some weights have got, for the keeper of checkpoints.

    Attributes:
        blown_up_since: the update with which they began to blow up, if they have.
    """

    identities: set[int]
    updates: int
    blown_up_since: int | None
    has_finding: bool


class _Inquiry:
    """Picks the one update that may get a finding, until the check is armed again.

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
        causes: those that have had a finding while updates are being skipped.
    """

    def __init__(self) -> None:
        self.first_weights: np.ndarray | None = None
        self.previous: Reading | None = None
        self.spoiled: dict[int, int] = {}
        self.stop_reason = ""
        self.causes = Causes()
        self._history = History()
        self._identities: Sequence[Sequence[int]] = ()
        self._has_warned = False
        self._has_told_a_spike = False
        self._data_of_fit: object = None
        self._has_finding = False
        self._is_row_explained = False
        """Whether a step of the current row of skips has been replayed."""
        self._at_first = np.zeros(0)
        """For each weight, Inf or NaN if it held that from the start and may go on doing so, as a
        bias of log(0) does, or a table with a row that is never used. Otherwise 0."""
        self._skips = Skips()
        self._inquiry = _Inquiry()

    def begin(self, description: Description, first_weights: np.ndarray) -> None:
        self._at_first = np.where(np.isfinite(first_weights), 0, first_weights)
        self.first_weights = np.where(np.isinf(first_weights), 0, first_weights)
        size = total_norm(np.nan_to_num(self.first_weights)[list(description.whole)])
        self._history.initial = size if math.isfinite(size) else None

    def observe(
        self,
        description: Description,
        reading: Reading,
        position: Position | None = None,
        now: float = 0.0,
    ) -> Decision:
        """Takes the reading of any replica. Only the first one's update is counted and logged."""
        is_update = description.stage == UPDATE
        if reading.skipped and description.moves_weights and is_update:
            known = self.previous.weights if self.previous else self.first_weights
            if known is None or len(known) != len(reading.weights):
                known = np.zeros_like(reading.weights)
            reading = reading._replace(weights=known)
        reading = self._without_meant_values(reading) if is_update else reading
        if description.stage not in (UPDATE, GRADIENTS):
            reading = reading._replace(number=self._latest_number())
        is_counted = description.leads or not is_update
        if position and position.given is not self._data_of_fit:
            self._data_of_fit = position.given
            self._history.fit_start = reading.number
        lost_before = self._skips.total
        if is_counted:
            self._skips.add(description, reading)
            self._is_row_explained &= self._skips.in_a_row != 1
        case = self._inquire(description, reading, position, now)
        if description.options.bad_update == "skip" and self.causes.is_first_spike(reading):
            case = case or self._case(description, reading, position)
        decision = Decision({}, case=case, needs_replay=case is not None and case.reading.alarm)
        if reading.spikes and not (reading.bad or reading.skipped or self._has_told_a_spike):
            self._has_told_a_spike = True
            self._history.note_warning(reading.number)
            decision = decision._replace(spike=self._case(description, reading, position))
        if not is_counted:
            return decision
        is_first_sound = math.isfinite(reading.norm) and not (self._history.points or reading.bad)
        tells_old_nan = is_update and is_first_sound and not self.spoiled
        old_nan = self._old_nan(description) if tells_old_nan else None
        if is_update:
            self._remember(description, reading, now)
        self.stop_reason = self.stop_reason or self._reason_to_stop(description, reading)
        is_lost = self._skips.total > lost_before
        decision = decision._replace(warning=self._count(description, reading), is_lost=is_lost)
        if not is_update:
            return decision
        # After a finding the loss counts too, because it can stay Inf with finite gradients.
        counts_loss = self._has_finding and description.has_loss and not reading.skipped
        return decision._replace(
            scalars=self._scalars(description, reading),
            loss=reading.loss if counts_loss else None,
            notice=self._notice(description, reading),
            blow_up=self._blow_up(description, reading, position),
            warning=old_nan or decision.warning,
        )

    def course(self) -> Course:
        identities = {key for keys in self._identities for key in keys}
        onset = self._history.blown_up_since()
        since = onset.number if onset else None
        return Course(identities, self._latest_number(), since, self._has_finding)

    def standing(self) -> Counts:
        """Those fields of the counts that tell how the optimizer stands now."""
        latest = self.previous
        since = self._history.blown_up_since()
        is_finite = not self.spoiled and bool(latest and math.isfinite(latest.norm))
        return Counts(
            loss=self._history.usual_loss() if is_finite else None,
            in_a_row=self._skips.in_a_row,
            is_finite=is_finite,
            is_set_back=self._history.is_set_back(),
            blown_up_at=since.time if since and not self._history.has_learnt_since(since) else None,
        )

    def start_another_log(self) -> None:
        """What has been told so far is told again, if it recurs."""
        self.causes = Causes()
        self._has_warned = False
        self._has_told_a_spike = False
        self._inquiry.wants_evidence |= self._inquiry.is_closed

    def wants_prompt_readings(self) -> bool:
        return self._latest_number() < self.causes.prompt_until

    def wants_rearming(self) -> bool:
        return bool(self.stop_reason) or self._inquiry.wants_evidence

    def rearm(self) -> str:
        """Notes that the next bad update will raise the alarm. Hands over the `stop_reason`."""
        reason = self.stop_reason
        self.stop_reason = ""
        self._inquiry = _Inquiry()
        if reason:
            self._skips.forget_rows()
            self._has_finding = False
            self.causes = Causes()
        return reason

    def _without_meant_values(self, reading: Reading) -> Reading:
        if not self._at_first.any() or len(self._at_first) != len(reading.weights):
            return reading
        if reading.bad and not reading.skipped:  # a NaN may be in use
            self._at_first = np.where(np.isnan(self._at_first), 0, self._at_first)
        is_inf = np.isinf(self._at_first) & np.isinf(reading.weights)
        is_nan = np.isnan(self._at_first) & np.isnan(reading.weights)
        return reading._replace(weights=np.where(is_inf | is_nan, 0, reading.weights))

    def _old_nan(self, description: Description) -> str | None:
        names = [name for name, size in zip(description.names, self._at_first) if math.isnan(size)]
        if not names:
            return None
        return tags.printable(
            f"NaN was in {quoted(names)} before any update that watch saw. The loss and the "
            "gradients are finite, so training goes on, and watch leaves that out of its norms."
        )

    def _latest_number(self) -> int:
        return self.previous.number if self.previous else 0

    def _inquire(
        self, description: Description, reading: Reading, position: Position | None, now: float
    ) -> Case | None:
        is_missed = reading.bad and not (reading.alarm or description.repeats)
        if is_missed and description.options.bad_update == "skip":
            self.causes.note_missed(description, reading)
        if not self._inquiry.is_concerned(reading):
            return None
        case = self._inquiry.consider(self._case(description, reading, position))
        if case is None:
            return None
        self._has_finding = True
        if description.options.bad_update != "skip" or not case.reading.alarm:
            return case
        self._inquiry.wants_evidence = True  # a later skip may have another cause
        is_about_to_stop = self._skips.in_a_row >= LONG_ROW - 1 and not self._is_row_explained
        if not (self.causes.is_worth_a_replay(description, reading, now) or is_about_to_stop):
            return None
        self._is_row_explained = True
        return case

    def logs_gradients(self, reading: Reading) -> bool:
        """False for a skipped update, which is only counted, whoever has skipped it."""
        return not reading.skipped and (self._inquiry.is_closed or math.isfinite(reading.norm))

    def _case(self, description: Description, reading: Reading, position: Position | None) -> Case:
        if description.stage == GRADIENTS:  # these are for the update that comes next
            reading = reading._replace(number=self._latest_number() + 1)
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

    def _remember(self, description: Description, reading: Reading, now: float) -> None:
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
            loss = reading.loss / reading.scale if description.has_loss else None
            self._history.add(Point(reading.number, reading.norm, size, rate, loss, now))
            self._identities = description.identities

    def _reason_to_stop(self, description: Description, reading: Reading) -> str:
        mode = description.options.bad_update
        if mode == "stop" and reading.skipped:
            if description.keeps_update:
                return f"the step of update {reading.number} wrote NaN or Inf to a variable."
            fault = "had huge gradients" if reading.is_huge else "was not finite"
            return f"update {reading.number} {fault}, and was not applied."
        if mode != "apply" and description.stage == UPDATE and reading.has_spoiled_weights:
            return f"after update {reading.number} the weights themselves are not finite."
        # A worker that only follows another has nothing to explain, and must stop when that does.
        if not (self._is_stuck() and (self._is_row_explained or description.has_other_workers)):
            return ""
        row = self._row(description)
        return f"{row} Skipping cannot help where every step meets the fault again."

    def _is_stuck(self) -> bool:
        if self._skips.in_a_row < LONG_ROW:
            return False
        is_hopeless = not self._history.points or self._history.has_blown_up()
        return is_hopeless or self._skips.in_a_row >= MOST_SKIPS

    def _row(self, description: Description) -> str:
        skipped = "updates" if description.stage == UPDATE else "steps"
        return f"the last {self._skips.in_a_row} {skipped} were all skipped."

    def _count(self, description: Description, reading: Reading) -> str | None:
        is_skip = reading.skipped and description.options.bad_update == "skip"
        if not is_skip or description.repeats:
            return None
        if reading.spikes == blowup.MOST_SPIKES and not reading.is_too_large:
            return (
                f"the last {reading.spikes} updates were all spikes, so from now on a gradient "
                f"norm of {reading.norm:.3g} counts as normal."
            )
        if self._skips.in_a_row == LONG_ROW and not self._is_stuck():
            return f"{self._row(description)} The run stops if that reaches {MOST_SKIPS:,}."
        if not self._skips.is_time_to_tell():
            return None
        updates = self._latest_number()
        if description.stage == UPDATE and self._skips.refused <= updates:
            return f"{self._skips.refused} updates have been skipped so far, by update {updates}."
        return f"{self._skips.refused} steps have been skipped so far."

    def _scalars(self, description: Description, reading: Reading) -> dict[str, float]:
        scalars = {"gradient_norm": reading.norm} if self.logs_gradients(reading) else {}
        scalars["weight_norm"] = total_norm(reading.weights)
        if description.is_scaled:
            scalars["loss_scale"] = reading.scale
        if description.is_scaled or description.options.bad_update != "apply":
            scalars["skipped_updates"] = self._skips.total
        return scalars

    def _notice(self, description: Description, reading: Reading) -> Finding | None:
        is_first_skip = reading.skipped and self._skips.total == 1
        is_for_another = description.has_other_workers and not reading.bad
        if is_first_skip and is_for_another and description.options.bad_update == "skip":
            return findings.of_another_workers_skip(reading.number)
        return None

    def _blow_up(
        self, description: Description, reading: Reading, position: Position | None
    ) -> Finding | None:
        points = self._history.points
        is_new_point = bool(points) and points[-1].number == reading.number
        if self._has_warned or self._inquiry.is_closed or not is_new_point:
            return None
        if not self._history.is_sustained():
            return None
        self._has_warned = True
        since = self._history.blown_up_since()
        self._history.note_warning(since.number if since else reading.number - blowup.SUSTAINED + 1)
        return findings.of_blow_up(self._case(description, reading, position))
