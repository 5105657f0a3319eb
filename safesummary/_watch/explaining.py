"""Leads a bad update from its replay to its finding, and tells that."""

from __future__ import annotations

import collections
import dataclasses
import os
import time
from typing import Callable, Hashable

from .._core import ledger
from .._core.findings import Finding
from .._core.options import Options
from .._core.records import Told
from .._live import pausing
from .._live.sink import Sink
from .decide import findings, samples
from .decide.findings import Case
from .guarding import warn_on_error
from .output import logs, saving
from .replay import budget, origins
from .replay.diagnose import Diagnose
from .types import Aftermath, Diagnosis, Position

Look = Callable[[], Aftermath]
"""Looks at a step's variables after it was skipped."""


class Explainer:
    """That of one optimizer. `latest` is its latest finding, whether that was told or not."""

    def __init__(self) -> None:
        self.latest: Finding | None = None
        self._arrivals: collections.deque[float] = collections.deque(maxlen=3)
        self._searched: object = None
        """The arrays of the `fit` whose bad samples have been named."""
        self._named: set[str] = set()
        """The variables that are known to have been left spoiled."""

    def note_update(self) -> None:
        self._arrivals.append(time.monotonic())

    def explain(
        self,
        sink: Sink | None,
        case: Case,
        diagnose: Diagnose | None,
        look: Look,
        is_new: Callable[[Hashable, float], bool],
    ) -> None:
        """Under `skip` a finding is told only if its cause, found in so many seconds, `is_new`."""
        start = time.monotonic()
        diagnosis = run_replay(diagnose, self._step_seconds()) if diagnose else Diagnosis()
        case = case._replace(aftermath=_inspect(look))
        if case.position and diagnosis.cause and diagnosis.cause.kind == "batch":
            case = case._replace(bad_samples=self._bad_samples(case.position))
        compose = findings.of_spike if case.reading.is_huge else findings.of_step
        was_bad_here = diagnose is not None or case.reading.bad
        self.latest = compose(case, diagnosis) if was_bad_here else findings.of_weights(case)
        cause = None if diagnosis.is_from_elsewhere else findings.cause_of(case, self.latest)
        settings = case.description.options
        if is_new(cause, time.monotonic() - start) or settings.bad_update != "skip":
            self._named.update(case.aftermath.spoiled)
            told = Told(self.latest, case.description.has_other_workers and not was_bad_here)
            self.latest = logs.announce(sink, told, settings, diagnosis.sources)
        self.name_leftovers(sink, case.reading.number, lambda: case.aftermath)

    def tell_spike(self, sink: Sink | None, case: Case, diagnose: Diagnose) -> None:
        diagnosis = run_replay(diagnose)
        warning = findings.of_spike(case, diagnosis)
        case.history.spike = case.history.spike or dataclasses.replace(warning, inputs=None)
        logs.announce(sink, Told(warning), case.description.options, diagnosis.sources)

    def name_leftovers(self, sink: Sink | None, update: int, look: Look) -> None:
        names = [name for name in _inspect(look).spoiled if name not in self._named]
        self._named.update(names)
        if names:
            finding = findings.of_leftovers(update, names)
            ledger.add_finding(finding)
            logs.tell(sink, Told(finding))

    def _bad_samples(self, position: Position) -> list[str]:
        if self._searched is not position.given:
            self._searched = position.given
            with warn_on_error("could not search the data for its bad samples"):
                parts = [origins.leaves(name, part, depth=3) for name, part in position.given]
                return list(samples.in_given_arrays(leaf for part in parts for leaf in part))
        return []

    def _step_seconds(self) -> float:
        """The shorter of two steps, since the program may have done other things before one."""
        times = list(self._arrivals)
        return min((later - earlier for earlier, later in zip(times, times[1:])), default=0.0)


def save_batch(settings: Options, update: int, diagnose: Diagnose) -> None:
    if saving.wants_batches(settings):
        with warn_on_error("could not save a skipped batch"):
            home = os.fspath(settings.save_findings or "")
            saving.save_batch(home, update, lambda: run_replay(diagnose, None).sources)


def run_replay(diagnose: Diagnose, step_seconds: float | None = 0.0) -> Diagnosis:
    """Runs `diagnose` while the program is held, since both may need all of a device's memory."""
    within_budget = budget.for_steps_of(step_seconds)
    with warn_on_error("could not name the op"), pausing.program_paused(), within_budget:
        return diagnose()
    return Diagnosis()


def _inspect(look: Look) -> Aftermath:
    with warn_on_error("could not look at the variables after a skip"):
        return look()._replace(is_known=not ledger.undoing_gaps)
    return Aftermath(is_known=False)
