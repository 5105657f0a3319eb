"""Remembers bad gradients that were computed in one call, for an update that a later call makes.

That is how gradients are accumulated by hand, and how an eager loop uses a traced function. They
raise no alarm by themselves, because the program may yet throw them away.
"""

from __future__ import annotations

from typing import Callable

import numpy as np

from .._core import ledger
from . import by_hand
from .check import Reading
from .description import Description
from .diagnosis import Diagnosis
from .monitor import Monitor
from .watcher import Watcher

Diagnose = Callable[[], Diagnosis]


class _Unapplied:
    def __init__(self) -> None:
        self.watcher = Watcher()
        """All functions that compute such gradients share its variables."""
        self._calls = 0
        self._bad: tuple[int, Diagnose, Description, Reading] | None = None
        self._is_used_up = False

    def receive(self, description: Description, reading: Reading, diagnose: Diagnose) -> None:
        self._calls += 1
        if reading.alarm:
            self._bad = self._bad or (self._calls, diagnose, description, reading)
        if self._bad and self._bad[2] is description and not np.isfinite(reading.weights).all():
            by_hand.announce(description, self._bad[3], self._bad[1])

    def add_to(self, own: Diagnose) -> Diagnose:
        """Gives an update's diagnosis, which may lead back to gradients that were received."""
        bad, self._bad, self._calls = self._bad, None, 0
        self._is_used_up |= bad is not None

        def diagnose() -> Diagnosis:
            found = own()
            if bad is None or not found.is_from_elsewhere:
                return found
            birth = found.lineage and found.lineage.birth
            carrier = birth.name if birth and birth.kind == "variable" else None
            return bad[1]()._replace(earlier_call=bad[0], carrier=carrier)

        return diagnose

    def before_call(self) -> None:
        """Once an update has had its chance to read the evidence, other evidence may replace it."""
        if self._is_used_up or self.watcher.monitor.is_forgotten:
            ledger.collect()
            self._is_used_up, self._bad = False, None
            is_reset = self.watcher.monitor.is_forgotten
            self._calls = 0 if is_reset else self._calls
            self.watcher.clear_alarm(count_afresh=is_reset)
            self.watcher.monitor = Monitor()


unapplied = _Unapplied()
