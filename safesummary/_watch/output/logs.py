"""Where watch's scalars and findings are written, and under which tags."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
import socket
import textwrap
import time
import uuid
import weakref
from typing import Iterator, Mapping

import numpy as np

from ..._core import findings, ledger, messages, options
from ..._core.findings import Finding
from ..._core.records import Told
from ..._live import eager, writer_thread
from ..._live.deliver import deliver_finite_scalars, histogram_series, scalar_series
from ..._live.pending import Histogram, Pending, Scalar, Verbatim
from ..._live.record import Series, event, metadata
from ..._live.sink import Sink, sinks
from ..._measure import host
from ..._measure.coerce import DEFAULT_BUCKETS
from ..._tf import tf
from ..types import Sources
from . import attempts, saving

_TAG = "watch/finding"
_NOT_FOR_TRAINING = re.compile("val|test", re.IGNORECASE)
_WORKER_SCRATCH = re.compile(r"[/\\]workertemp_\d+(?=[/\\]|$)")
"""Keras' callback has all workers but the chief write here, and deletes it when training ends."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)

_ranks: weakref.WeakKeyDictionary[ledger.Run, dict[int, Iterator[int]]]
_ranks = weakref.WeakKeyDictionary()
"""For each writer of a run, the count of its optimizers. `reset()` drops a run, and so these."""


class OptimizerLog:
    """The tags of one optimizer. `rank` is its place among those of its run, if that is known.

    Attributes:
        runs: the log directories that its readings went to, and "" for none.
    """

    def __init__(self, rank: int | None) -> None:
        self.runs: list[str] = []
        self._rank = rank
        self._ranks: dict[int, int] = {}
        """By the number of the sink."""
        self._latest: weakref.ref[Sink] | None = None

    def latest_sink(self) -> Sink | None:
        return self._latest() if self._latest else None

    def tag(self, sink: Sink | None, name: str) -> str:
        """Two optimizers that log to one run, as a GAN's do, each get their own tags."""
        writer = sink.number if sink else 0
        if writer not in self._ranks:
            self._ranks[writer] = self._rank or _next_rank(sink)
        rank = self._ranks[writer]
        return f"watch/{name}" if rank == 1 else f"watch/optimizer_{rank}/{name}"

    def write(self, sink: Sink | None, scalars: Mapping[str, float], step: int) -> None:
        """Logs the scalars of one update. With no `sink`, it only notes that there was none."""
        run = sink.run if sink else ""
        if run not in self.runs:
            self.runs.append(run)
        if sink is None:
            return
        self._latest = weakref.ref(sink)
        settings = options.current()
        points = []
        for name, value in scalars.items():
            # A norm can be too large for a float32 and yet be finite.
            number = np.float32(min(value, _FLOAT32_MAX) if math.isfinite(value) else value)
            series = scalar_series(self.tag(sink, name), settings)._replace(
                can_wait=True, counts_from=1
            )
            points.append((series, step, number))
        is_finite = all(map(math.isfinite, scalars.values()))
        now = time.time()

        def log() -> None:
            # A flush of a remote log is an upload, so these wait for one that the program causes.
            if not (is_finite and deliver_finite_scalars(sink, points, now, can_wait=True)):
                for series, _, number in points:
                    eager.log(Pending(series, Scalar(number), step), sink)

        if is_finite and not writer_thread.thread.is_current():
            writer_thread.hand_over(log, [sink])
        else:
            log()

    def write_histogram(
        self, sink: Sink, weight: str, histogram: host.Counted, scale: float, step: int
    ) -> None:
        """Writes the histogram of a gradient that still holds a loss `scale`."""
        unscaled = histogram._replace(table=histogram.table / [scale, scale, 1])
        series = histogram_series(self.tag(sink, f"gradients/{weight}"), options.current())
        eager.log(Pending(series, Histogram(unscaled, DEFAULT_BUCKETS), step), sink)


def _next_rank(sink: Sink | None) -> int:
    """Counts the optimizers of one writer. A rerun opens a new one, and so gets the same tags."""
    writers = _ranks.setdefault(ledger.run_named(sink.run if sink else ""), {})
    return next(writers.setdefault(sink.number if sink else 0, itertools.count(1)))


def likeliest_sink() -> Sink | None:
    """The sink for a step with no default writer: the newest, if possible one for training."""
    opened = sinks()
    training = [sink for sink in opened if not _NOT_FOR_TRAINING.search(os.path.basename(sink.run))]
    return (training or opened)[-1] if opened else None


def validation_sink() -> Sink | None:
    """The sink for a finding outside training: the newest that is for validation, or else any."""
    named = [sink for sink in sinks() if _NOT_FOR_TRAINING.search(os.path.basename(sink.run))]
    return named[-1] if named else likeliest_sink()


def say(text: str) -> None:
    """Unlike `messages.say`, this keeps the breaks between lines."""
    messages.logger.warning("safesummary: %s", text)


def announce(sink: Sink | None, told: Told, settings: options.Options, sources: Sources) -> Finding:
    """Saves, keeps, says and logs a finding. Gives it with the line on where it was saved."""
    finding = told.finding
    if settings.save_findings and finding.kind == findings.NOT_FINITE:
        saved = saving.save(
            os.fspath(settings.save_findings), finding.update, finding.text, sources
        )
        finding = dataclasses.replace(finding, text=finding.text + saved)
    ledger.add_finding(finding)
    tell(sink, told._replace(finding=finding))
    return finding


def tell(sink: Sink | None, told: Told) -> None:
    say(told.finding.text)
    attempt = attempts.of(sink)
    if sink and _WORKER_SCRATCH.search(sink.run):
        add_to_closed_run(_WORKER_SCRATCH.sub("", sink.run), told)
    elif sink:
        attempts.put(sink, attempt.name if attempt else "", told)
        write_text(sink, told.finding.text, told.finding.update)


def write_text(sink: Sink, text: str, update: int) -> None:
    payload = Verbatim(_TAG, metadata("text"), _as_code(text))
    eager.log(Pending(Series(_TAG, b"", options.current()), payload, update), sink)


def add_to_closed_run(directory: str, told: Told) -> None:
    # A writer of our own would be taken for the newest open one, so this file is made by hand.
    name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(directory)
    with tf.io.TFRecordWriter(os.path.join(directory, name + ".finding")) as file:
        file.write(attempts.as_event("", told))
        text = _as_code(told.finding.text)
        file.write(event(_TAG, metadata("text"), text, told.finding.update, time.time()))


def _as_code(text: str) -> bytes:
    """A tensor of it in Markdown, so that source text stays text."""
    return tf.make_tensor_proto(textwrap.indent(text, "    ")).SerializeToString()
