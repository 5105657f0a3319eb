"""Judges the gradients of an eager tape, and then the update that gets them."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any, Callable, Sequence

import numpy as np

from ...._core import options
from ...._live import destination, writer_thread
from ...._tf import tf
from ...._tf.training import optimizers, variables
from ...._tf.training.optimizers import Optimizer
from ...._tf.training.variables import Handle, Variable
from ... import watcher
from ...guarding import undoing
from ...replay import diagnose, origins, tape
from ...replay.recording import Recording
from ...types import GRADIENTS, STATE, Aftermath, CheckState, Diagnosis, Reading, Sources
from .. import by_hand, check, histograms, norms, pending_gradients, progress
from ..differentiations import Differentiation
from ..pending_gradients import BadGradients, Taped, Waiting
from ..update import Update, describe
from .step import OUTSIDE_THE_TAPE, FinishedUpdate, current

_CHANGED = Diagnosis(
    obstacle="They were finite when the tape gave them, so look at what is done to them after that."
)


def end_tape(recording: Recording, found: Differentiation, watched: Sequence[Variable]) -> None:
    """Checks the gradients that a tape has given, and leaves them to wait for their update."""
    by_hand.seen.gradients = True
    writer_thread.catch_up_if_busy()  # an earlier traced update must not take these gradients
    pending = pending_gradients.of_tapes(found.sources)
    earlier = pending.waiting
    step = current()
    step.add_gradients(found, recording)
    loss = None if found.loss is None else tf.stop_gradient(found.loss)
    update = found.as_update()._replace(state=step.judged())
    suspects, norm = _suspects(update)
    bad = None
    if suspects:
        step.note_bad_tape(recording)
        replay: diagnose.Diagnose = Diagnosis
        if not earlier.first_bad:
            replay = diagnose.of_tape(recording, suspects, [*watched, *found.sources])
        bad = _bad_gradients(update, earlier.calls, replay)
        bad = bad._replace(reading=bad.reading._replace(alarm=not earlier.first_bad))
        if options.current().bad_update == "skip":
            step.may_leave_out(pending, bad)
    if earlier.first_bad:
        before = earlier.first_bad.reading.weights
        by_hand.announce_if_applied(earlier.first_bad, before, norms.weight_squares(update.weights))
    may_spike = not suspects and step.has_leapt(found, norm)
    batch = tape.batch_of(recording) if may_spike else Sources()
    pending.add(bool(suspects), bad, Taped(loss, batch))
    origins.running.batch = ()


def _suspects(update: Update) -> tuple[list[diagnose.Suspect], float]:
    """What is not finite, and the norm of the gradients."""
    checked = [suspect for suspect in update.checked() if suspect.tensor is not None]
    plain = [suspect for suspect in checked if suspect.kind != STATE]
    checked = [*plain, *(suspect for suspect in checked if suspect.kind == STATE)]
    squares = norms.half_squares([tensor for _, tensor in plain], update.state)
    norm = float(norms.of(squares[len(plain) - len(update.gradients) : len(plain)].sum()))
    return list(itertools.compress(checked, ~np.isfinite(squares))), norm


def _bad_gradients(update: Update, earlier_calls: int, replay: diagnose.Diagnose) -> BadGradients:
    judgement = check.judge(update, CheckState(number=earlier_calls), "apply")
    reading = Reading.parse(check.record_of(update, judgement), len(update.weights))
    description = describe(update, None)._replace(stage=GRADIENTS)
    return BadGradients(description, reading, replay, progress.eager_clock(GRADIENTS).read())


class EagerUpdate:
    """Making one judges the update. Then `apply`, `finish` and `end` are called in turn."""

    gate = None

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._watcher = watcher.of(optimizer)
        writer_thread.catch_up_if_busy()  # a function may have computed these gradients
        identities = list(map(variables.identities, update.weights))
        self._taken = pending_gradients.take(identities, threading.get_ident())
        tapes = [waiting for waiting in self._taken if waiting.taped]
        latest = tapes[-1] if tapes else Waiting()
        self._waiting = next((waiting for waiting in tapes if waiting.first_bad), latest)
        self._step = current()
        self._weights = pending_gradients.flat(identities)
        judged = self._step.take_gradients(self._weights)
        loss = self._waiting.taped.loss if self._waiting.taped else None
        self._update = update._replace(loss=loss, state=judged)
        self._description = describe(self._update, optimizer)
        measure = functools.partial(norms.measure_weights, update.weights)
        self._watcher.before_update(self._description, measure)
        self._store = self._watcher.stores.in_python(self._description.replica)
        mode = self._description.options.bad_update
        self._judgement = check.judge(self._update, self._store.load(), mode)

    def apply(self, proceed: Callable[[], Any]) -> Any:
        with undoing():
            pending_gradients.settle(self._weights, lambda: bool(self._judgement.skip))
            if self._judgement.skip:
                self._step.skip()
        if self._judgement.skip:
            return optimizers.iterations(self._optimizer)
        with self._step.in_optimizer(self._description):
            if all(self._description.whole):
                return proceed()
            with variables.noting_eager_ops():
                return proceed()

    def finish(self) -> None:
        description = self._description
        record = check.record_of(self._update, self._judgement)
        self._store.store(self._judgement.state)
        reading = Reading.parse(record, len(description.names))
        replay = pending_gradients.traced_back(self._diagnose, self._taken)
        sink = destination.default_sink()
        position = progress.eager_clock((id(self._optimizer), description.replica)).read()
        outside = list(self._step.written_outside.values())
        look = functools.partial(_look_at, self._step.used, outside, self._update.weights)
        self._step.after_update(FinishedUpdate(self._watcher, description, reading, position))
        self._step.used = []
        pending_gradients.report_left_out(self._taken, self._watcher, sink, reading)
        self._watcher.receive(sink, description, reading, position, replay, look)
        period = histograms.period(description)
        if period and reading.number % period == 0:
            gradients = self._update.gradients
            histograms.send(self._watcher, description, tf.constant(record), gradients, True)

    def end(self) -> None:
        if self._description.is_last:  # all replicas have now had their say
            self._watcher.stop_if_diverged()

    def _diagnose(self) -> Diagnosis:
        waiting = self._waiting
        if waiting.first_bad:
            diagnosis = waiting.first_bad.diagnose()
            return waiting.dated(diagnosis) if waiting.calls > 1 else diagnosis
        if np.isfinite(norms.half_squares(self._update.gradients)).all():
            is_finite = np.isfinite(norms.half_squares([], self._update.state)).all()
            sources = waiting.taped.sources if waiting.taped else Sources()
            return Diagnosis(sources=sources) if is_finite else OUTSIDE_THE_TAPE
        return _CHANGED if waiting.taped else diagnose.UNSEEN


def _look_at(
    used: Sequence[Handle], written: Sequence[Variable], weights: Sequence[Variable]
) -> Aftermath:
    """Without their values from before, only a NaN shows that these variables are spoiled."""
    names = origins.variable_names(written, weights)
    trained = pending_gradients.flat(map(variables.identities, weights))
    spoiled = []
    for handle in [*used, *(variable.handle for variable in written)]:
        spec = variables.spec(handle)
        is_small = spec and spec.dtype.is_floating and not variables.is_large(spec)
        is_wanted = is_small and id(handle) not in trained
        if is_wanted and np.isnan(norms.half_squares([variables.read(handle)])[0]):
            spoiled.append(names.get(id(handle), "Variable"))
    return Aftermath(list(dict.fromkeys(spoiled)))
