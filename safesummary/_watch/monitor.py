"""Receives each update's reading in Python: logs it, and at the alarm announces a finding."""

from __future__ import annotations

import collections
import itertools
import math
import os
import re
import textwrap
import weakref
from typing import Callable, Iterator, NamedTuple, Sequence

from .. import _live
from .._core import ledger, messages, tags
from .._core.findings import Finding
from .._measure import host
from .._tf import replica_id
from . import histograms, wording
from .check import Reading, Update
from .diagnosis import Diagnosis
from .fit import Position
from .notes import quietly

HISTORY = 100
"""So many gradient norms are kept, to tell whether they had been growing."""

_NOT_FOR_TRAINING = re.compile("val|test", re.IGNORECASE)
_optimizers: weakref.WeakKeyDictionary[ledger.Run, Iterator[int]] = weakref.WeakKeyDictionary()


class Site(NamedTuple):
    """A place in the program where an optimizer is called. It holds no part of a graph."""

    names: list[str]
    has_loss: bool
    scaled: bool
    replica: int

    @classmethod
    def of(cls, update: Update) -> Site:
        return cls(update.names, update.loss is not None, update.scale is not None, replica_id())


class Monitor:
    """Follows one optimizer. `rank` is its place among those of its run, where that is known."""

    def __init__(self, rank: int | None = None) -> None:
        self._rank = rank
        self._ranks: dict[str, int] = {}
        self._norms: collections.deque[float] = collections.deque(maxlen=HISTORY)
        self._alarmed = False
        self._skipped = self._last_skipped = 0
        self._top_scale = 0.0

    def receive(
        self,
        sink: _live.Sink | None,
        site: Site,
        reading: Reading,
        position: Position | None,
        diagnose: Callable[[Reading], Diagnosis],
    ) -> None:
        with quietly("left an update out of the log"):
            sink = sink or _likeliest_sink()
            if site.scaled:
                self._top_scale = max(self._top_scale, reading.scale)
                if not math.isfinite(reading.norm) and reading.number > self._last_skipped:
                    self._skipped, self._last_skipped = self._skipped + 1, reading.number
            if reading.alarm and not self._alarmed:
                self._alarmed = True
                _announce(sink, self._find(site, reading, position, diagnose))
            if site.replica == 0:
                self._log(sink, site, reading)

    def receive_histograms(
        self,
        sink: _live.Sink | None,
        site: Site,
        reading: Reading,
        found: Sequence[histograms.Histogram],
    ) -> None:
        with quietly("left the histograms out of the log"):
            sink = sink or _likeliest_sink()
            if sink is None or not self._counts(reading):
                return
            for name, histogram in zip(site.names, found):
                tag = f"{self._prefix(sink.run)}gradients/{name}"
                histograms.log(sink, tag, histogram, reading.gradient_scale, reading.number)

    def stop_if_diverged(self) -> None:
        """Raises the verdict of a run that this optimizer's readings went to."""
        for run in list(self._ranks):
            _live.stop_if_diverged(run)

    def _counts(self, reading: Reading) -> bool:
        """Before the alarm, gradients that are not finite are loss scaling at its work."""
        return self._alarmed or math.isfinite(reading.norm)

    def _log(self, sink: _live.Sink | None, site: Site, reading: Reading) -> None:
        run, step = "" if sink is None else sink.run, reading.number
        prefix = self._prefix(run)
        if math.isfinite(reading.norm):
            self._norms.append(reading.norm)
        scalars = {"gradient_norm": reading.norm} if self._counts(reading) else {}
        if site.scaled:
            scalars.update(loss_scale=reading.scale, skipped_updates=self._skipped)
        for name, value in scalars.items():
            if sink is None:  # `stop_after` needs no writer
                ledger.observe(run, prefix + name, step, host.scalar_tally(value))
            else:
                _live.log_scalar(sink, prefix + name, value, step)
        if self._alarmed and site.has_loss:  # it can stay Inf while its gradients are finite
            ledger.observe(run, prefix + "loss", step, host.scalar_tally(reading.loss))

    def _prefix(self, run: str) -> str:
        """Two optimizers that log to one run, as a GAN's do, each get their own tags."""
        if run not in self._ranks:
            count = _optimizers.setdefault(ledger.run_named(run), itertools.count(1))
            self._ranks[run] = self._rank or next(count)
        return "watch/" if self._ranks[run] == 1 else f"watch/optimizer_{self._ranks[run]}/"

    def _find(
        self,
        site: Site,
        reading: Reading,
        position: Position | None,
        diagnose: Callable[[Reading], Diagnosis],
    ) -> Finding:
        origin, culprit = "unknown", wording.Culprit()
        lines = [wording.symptoms(site.names, reading)]
        with quietly("could not name the op"):
            diagnosis = diagnose(reading)
            lines = wording.explain(diagnosis, site.names, reading)
            origin, culprit = diagnosis.origin, wording.culprit(diagnosis)
        if origin != "batch":
            lines += wording.trend(list(self._norms))
        text = "\n  ".join(map(tags.printable, [self._headline(site, reading, position), *lines]))
        epoch, batch = position or (None, None)
        return Finding(reading.number, epoch, batch, origin, *culprit, text)

    def _headline(self, site: Site, reading: Reading, position: Position | None) -> str:
        details = [f"epoch {position.epoch}, batch {position.batch}"] if position else []
        details += [f"replica {site.replica}"] if site.replica else []
        update = f"update {reading.number}" + (f" ({', '.join(details)})" if details else "")
        if not site.scaled:
            return f"{update} is the first that is not finite."
        if not math.isfinite(reading.loss):
            return f"{update} has a loss that is not finite, which no loss scale can mend."
        return (
            f"loss scaling is not recovering: by {update} it has skipped {self._skipped} updates, "
            f"and its scale has fallen from {self._top_scale:g} to {reading.scale:.3g}."
        )


def _announce(sink: _live.Sink | None, finding: Finding) -> None:
    ledger.add_finding(finding)
    messages.logger.warning("safesummary: %s", finding.text)
    if sink is not None:  # as a Markdown code block, so that source text stays text
        _live.log_text(sink, "watch/finding", textwrap.indent(finding.text, "    "), finding.update)


def _likeliest_sink() -> _live.Sink | None:
    """For a step with no default writer: the newest one, if possible not one for evaluation."""
    sinks = _live.sinks()
    training = [s for s in sinks if not _NOT_FOR_TRAINING.search(os.path.basename(s.run))]
    return (training or sinks)[-1] if sinks else None
