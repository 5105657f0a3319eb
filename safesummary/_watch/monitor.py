"""Receives each update's reading in Python: logs it, announces a finding, and stops a run."""

from __future__ import annotations

import math
import weakref
from typing import Callable, Sequence

import numpy as np

from .. import _live
from .._core import blowup, ledger, messages, tags
from .._core.findings import ELSEWHERE, SKIPPED, STOPPING, Finding
from .._measure import host
from . import findings, histograms, logs
from .check import Reading, total
from .description import Description
from .diagnosis import Diagnosis
from .history import History, Point, Position
from .provenance import quietly

MOST_SKIPS = 20
"""`bad_update="skip"` stops a run once it has skipped this many updates in a row."""

_monitors: weakref.WeakSet[Monitor] = weakref.WeakSet()


class Monitor:
    """Follows one optimizer. `rank` is its place among those of its run, where that is known.

    Attributes:
        must_stop: whether `stop_if_diverged` has something to raise for `bad_update`.
        wants_evidence: whether the step should set aside its next bad update again.
    """

    def __init__(self, rank: int | None = None) -> None:
        self.must_stop = self.wants_evidence = False
        self._rank, self._since_reset = rank, ledger.run_named("")
        self._ranks: dict[int, int] = {}
        self._runs: dict[str, None] = {}
        self._sink: Callable[[], _live.Sink | None] = lambda: None
        self._history, self._has_warned = History(), False
        self._initial: np.ndarray | None = None
        self._previous: Reading | None = None
        self._finding: Finding | None = None
        self._is_explained = False
        self._deferred: findings.Case | None = None
        self._spoiled: dict[int, str] = {}
        self._skipped = self._in_a_row = 0
        self._top_scale = 0.0
        self._verdict: ledger.Diverged | None = None
        self._reason = ""
        _monitors.add(self)

    @property
    def is_forgotten(self) -> bool:
        """Whether `safesummary.reset()` has been called since it was made."""
        return self._since_reset is not ledger.run_named("")

    @property
    def is_in_use(self) -> bool:
        return not self.is_new and not self.is_forgotten

    @property
    def is_new(self) -> bool:
        return self._initial is None

    def begin(self, description: Description, squares: np.ndarray) -> None:
        """Takes `check.weight_squares` from before the first update."""
        self._initial = np.sqrt(2 * np.asarray(squares))
        size = total(self._initial[description.whole])
        self._history.initial = size if math.isfinite(size) else None

    def expect_evidence(self) -> None:
        """The step's memory has been cleared, so its next bad update raises the alarm again."""
        self.wants_evidence = self._is_explained = False

    def receive(
        self,
        sink: _live.Sink | None,
        description: Description,
        reading: Reading,
        position: Position | None,
        diagnose: Callable[[], Diagnosis],
    ) -> None:
        with quietly("left an update out of the log"):
            sink = sink or logs.likeliest_sink()
            if description.leads:
                self._count(sink, description, reading)
            if not self._is_explained and (reading.bad or self._deferred or _is_dead(reading)):
                self._investigate(sink, self._case(sink, description, reading, position), diagnose)
            if description.leads:
                self._follow(description, reading)
                self._log(sink, description, reading)
                self._judge(description, reading)

    def receive_histograms(
        self,
        sink: _live.Sink | None,
        description: Description,
        reading: Reading,
        found: Sequence[histograms.Histogram],
    ) -> None:
        with quietly("left the histograms out of the log"):
            sink = sink or logs.likeliest_sink()
            if sink is not None and self._is_logged(reading):
                for name, histogram in zip(description.names, found):
                    tag = f"{self._prefix(sink)}gradients/{name}"
                    histograms.log(sink, tag, histogram, reading.gradient_scale, reading.number)

    def stop_if_diverged(self) -> None:
        """Raises this optimizer's verdict, or that of a run which its readings went to."""
        error, self._verdict = self._verdict, None
        if error is not None:  # the verdict on a tag that is in the log comes first
            error = ledger.run_named(error.run).verdict or error
        if self.must_stop:
            error = self._refusal()
        if error is not None:
            error.finding = self._finding
            ledger.run_named(error.run).verdict = error
            _live.stop_if_diverged(error.run)
        for run in filter(None, list(self._runs)):
            _live.stop_if_diverged(run)

    def _count(self, sink: _live.Sink | None, description: Description, reading: Reading) -> None:
        self._runs[sink.run if sink else ""] = None
        self._sink = weakref.ref(sink) if sink else self._sink
        self._top_scale = max(self._top_scale, reading.scale)
        self._in_a_row = self._in_a_row + 1 if reading.skipped else 0
        self._skipped += reading.skipped or (description.scaled and not math.isfinite(reading.norm))
        if reading.skipped:
            ledger.count_skipped_update()
            is_first = self._skipped == 1 and description.options.bad_update == "skip"
            if is_first and description.has_other_workers and not reading.bad:
                text = f"update {reading.number} is finite here, so {ELSEWHERE}.\n  {SKIPPED}"
                messages.logger.warning("safesummary: %s", text)
                logs.write_finding(sink, text, reading.number)

    def _case(
        self,
        sink: _live.Sink | None,
        description: Description,
        reading: Reading,
        position: Position | None,
    ) -> findings.Case:
        others = [each for each in list(_monitors) if each is not self and each.is_in_use]
        previous = self._previous
        previous = previous if previous and previous.number < reading.number else None
        known = self._history, previous, spoiled_weights(but=self), (self._skipped, self._top_scale)
        return findings.Case(description, reading, position, *known, sink is not None, bool(others))

    def _investigate(
        self, sink: _live.Sink | None, case: findings.Case, diagnose: Callable[[], Diagnosis]
    ) -> None:
        is_first = not self._deferred or self._deferred.reading.number >= case.reading.number
        if case.reading.alarm and is_first:
            finding = None
            with quietly("could not name the op"):
                finding = findings.of_step(case, diagnose())
            finding = finding or findings.of_step(case, Diagnosis())
        elif case.reading.bad and not self._deferred:
            return
        else:
            # Another replica's gradients may have spoiled the weights, and its reading is to come.
            self._deferred = self._deferred or case
            if (
                case.description.local_replicas > 1
                and self._deferred.reading.number >= case.reading.number
            ):
                return
            finding = findings.of_weights(self._deferred, self._initial)
        self._finding, self._is_explained, self._deferred = finding, True, None
        logs.announce(sink, finding)

    def _follow(self, description: Description, reading: Reading) -> None:
        self._previous, self._spoiled = reading, self._spoiled if _is_dead(reading) else {}
        for index in np.flatnonzero(~np.isfinite(reading.weights)):
            for key in description.identities[index]:
                self._spoiled.setdefault(key, f"update {reading.number} of another optimizer")
        if reading.skipped or reading.bad or _is_dead(reading) or not math.isfinite(reading.norm):
            return
        rate = reading.rate if description.has_rate else None
        size = total(reading.weights[description.whole])
        self._history.add(Point(reading.number, reading.norm, size, rate))
        if not (self._has_warned or self._is_explained) and self._history.is_sustained():
            self._has_warned = True
            opening = (
                f"training has been blowing up for {blowup.SUSTAINED} updates, "
                f"though update {reading.number} is still finite."
            )
            lines = map(tags.printable, [opening, *self._history.describe()])
            messages.logger.warning("safesummary: %s", "\n  ".join(lines))

    def _is_logged(self, reading: Reading) -> bool:
        """A skipped update is only counted, whether we or loss scaling skipped it."""
        return not reading.skipped and (self._is_explained or math.isfinite(reading.norm))

    def _log(self, sink: _live.Sink | None, description: Description, reading: Reading) -> None:
        prefix, step = self._prefix(sink), reading.number
        scalars = {"gradient_norm": reading.norm} if self._is_logged(reading) else {}
        scalars["weight_norm"] = total(reading.weights)
        if description.scaled:
            scalars["loss_scale"] = reading.scale
        if description.scaled or description.options.bad_update != "apply":
            scalars["skipped_updates"] = self._skipped
        for name, value in scalars.items():
            if sink is None:
                self._observe(prefix + name, step, value, "")
            else:  # a norm can be too large for a float32 and yet be finite
                _live.log_scalar(sink, prefix + name, _narrowed(value), step)
        if self._is_explained and description.has_loss and not reading.skipped:
            # It can stay Inf while its gradients are finite.
            self._observe(prefix + "loss", step, reading.loss, sink.run if sink else "")

    def _observe(self, tag: str, step: int, value: float, run: str) -> None:
        """`stop_after` needs no writer. The verdict must not wait where other optimizers look."""
        with ledger.lock:
            ledger.observe("", tag, step, host.scalar_tally(value))
            unlogged = ledger.run_named("")
            if unlogged.verdict is not None:
                unlogged.verdict.run = run
                self._verdict, unlogged.verdict = self._verdict or unlogged.verdict, None
                unlogged.streaks.clear()

    def _judge(self, description: Description, reading: Reading) -> None:
        mode, reason = description.options.bad_update, ""
        if mode == "stop" and reading.skipped:
            reason = f"update {reading.number} was not finite, and was not applied."
        elif mode != "apply" and _is_dead(reading):
            reason = f"after update {reading.number} the weights themselves are not finite."
        elif self._in_a_row == MOST_SKIPS - 1 and self._skipped > self._in_a_row:
            self.wants_evidence = True  # the finding was about an earlier skip
        elif self._in_a_row >= MOST_SKIPS and not self.wants_evidence:
            reason = (
                f"the last {self._in_a_row} updates were all skipped. Skipping cannot help where "
                "the weights have blown up, or where every batch is bad."
            )
        if reason and not self.must_stop:
            self.must_stop, self._reason = True, reason

    def _refusal(self) -> ledger.Diverged:
        self.must_stop, self._in_a_row = False, 0
        text, sink = STOPPING + self._reason, self._sink()
        step = self._previous.number if self._previous else 0
        with quietly("left that out of the log"):
            logs.write_finding(None if sink is None or sink.closed else sink, text, step)
        error = ledger.Diverged(
            f"safesummary: {text}" + (f"\n{self._finding.text}" if self._finding else "")
        )
        error.tag, error.run = self._prefix(sink) + "gradient_norm", list(self._runs)[-1]
        error.step = self._finding.update if self._finding else step
        return error

    def _prefix(self, sink: _live.Sink | None) -> str:
        """Two optimizers that log to one run, as a GAN's do, each get their own tags."""
        writer = sink.number if sink else 0
        if writer not in self._ranks:
            self._ranks[writer] = self._rank or logs.next_rank(sink)
        return logs.prefix(self._ranks[writer])


def spoiled_weights(but: Monitor | None = None) -> dict[int, str]:
    """By identity, the weights that an optimizer's update has left not finite, and which update."""
    current = (each for each in list(_monitors) if each is not but and each.is_in_use)
    return {key: update for each in current for key, update in each._spoiled.copy().items()}


def _is_dead(reading: Reading) -> bool:
    return not np.isfinite(reading.weights).all()


def _narrowed(value: float) -> float:
    return min(value, float(np.finfo(np.float32).max)) if math.isfinite(value) else value
