"""Counts the steps that are skipped, and bounds the work of telling their causes apart."""

from __future__ import annotations

import math
from typing import Hashable

import numpy as np

from ..types import Description, Reading

MOST_CAUSES = 10
"""An optimizer gets no more findings than this while it skips."""
FREE_SECONDS = 3.0
SHARE_OF_THE_RUN = 0.01
"""Replays that find a known cause may take `FREE_SECONDS`, and this share of the time after it."""
PROMPT_UPDATES = 1000
"""After a skip has gone unexamined, so many updates each wait until the one before is judged."""


class Skips:
    """Counts the updates that were not applied.

    Attributes:
        total: all of them, whether `bad_update` or loss scaling chose so.
        refused: those that `bad_update` kept from being applied.
        in_a_row: how many steps were skipped since the last that was not. Several updates that
            one step makes on its batch, as PPO's are, count as one.
    """

    def __init__(self) -> None:
        self.total = 0
        self.refused = 0
        self.in_a_row = 0
        self.top_scale = 0.0
        self._rows: dict[str, tuple[int, int]] = {}
        """For each stage: the number of its latest skip, and how long that row of skips is."""
        self._told = 1

    def add(self, description: Description, reading: Reading) -> None:
        has_overflowed = description.is_scaled and not math.isfinite(reading.norm)
        self.total += reading.skipped or has_overflowed
        self.refused += reading.skipped
        self.top_scale = max(self.top_scale, reading.scale)
        self.in_a_row = 0
        if reading.skipped:
            latest, length = self._rows.get(description.stage, (0, 0))
            goes_on = length > 0 and reading.number <= latest + 1
            self.in_a_row = length + (not description.repeats) if goes_on else 1
            self._rows[description.stage] = reading.number, self.in_a_row

    def forget_rows(self) -> None:
        self._rows = {}
        self.in_a_row = 0

    def is_time_to_tell(self) -> bool:
        """True each time that the count has doubled."""
        if self.refused < 2 * self._told:
            return False
        self._told = self.refused
        return True


class Causes:
    """The causes that have been told."""

    def __init__(self) -> None:
        self._told: set[Hashable] = set()
        self._symptoms: set[Hashable] = set()
        self._began: float | None = None
        self._spent = 0.0
        self._missed: set[Hashable] = set()
        self._has_had_a_spike = False
        self.prompt_until = 0
        """The number of the last update that is to wait."""

    def is_first_spike(self, reading: Reading) -> bool:
        """The first that is skipped is told even if it has no evidence, as its norms show it."""
        is_first = reading.bad and reading.is_huge and not self._has_had_a_spike
        self._has_had_a_spike |= is_first
        return is_first

    def note_missed(self, description: Description, reading: Reading) -> None:
        """A skip came so soon after another that the check had not been armed again.

        The same two batches may meet in each epoch, so its cause could otherwise stay unknown.
        """
        symptoms = _symptoms(description, reading)
        if symptoms not in self._missed and len(self._missed) < MOST_CAUSES:
            self._missed.add(symptoms)
            self.prompt_until = reading.number + PROMPT_UPDATES

    def is_worth_a_replay(self, description: Description, reading: Reading, now: float) -> bool:
        """Whether to replay a reading. The first few new patterns need no time to spare."""
        self._began = now if self._began is None else self._began
        if len(self._told) >= MOST_CAUSES:
            return False
        symptoms = _symptoms(description, reading)
        if symptoms not in self._symptoms and len(self._symptoms) < MOST_CAUSES:
            self._symptoms.add(symptoms)
            return True
        return self._spent < FREE_SECONDS + SHARE_OF_THE_RUN * (now - self._began)

    def is_new(self, cause: Hashable, seconds: float) -> bool:
        """Notes a replay that took so many `seconds`, and found this `cause`.

        None stands for gradients whose evidence was not kept, which may have any earlier cause.
        """
        if cause in self._told or (cause is None and self._told):
            self._spent += seconds
            return False
        self._told.add(cause)
        return True


def _symptoms(description: Description, reading: Reading) -> Hashable:
    figures = np.array([reading.loss, reading.rate, *reading.state, *reading.gradients])
    return description.stage, np.isnan(figures).tobytes(), np.isinf(figures).tobytes()
