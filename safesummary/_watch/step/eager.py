"""An eager step, from its tape to its optimizer. Python itself judges and skips the update."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Sequence

import numpy as np

from ..._live import destination, writer_thread
from ..._tf import tf
from ..._tf.training import optimizers, variables
from ..._tf.training.optimizers import Optimizer
from ..._tf.training.variables import Variable
from .. import watcher
from ..replay import diagnose, lineage, origins
from ..replay.recording import Recording
from ..types import CheckState, Diagnosis, Reading
from . import by_hand, check, forward_state, histograms, pending_gradients, progress
from .differentiations import Differentiation
from .pending_gradients import BadGradients, Taped, Waiting
from .update import Update, describe

_UNSEEN = Diagnosis(
    obstacle="They were already so when the optimizer got them, and watch did not see them made.",
    is_from_elsewhere=True,
)
_CHANGED = Diagnosis(
    obstacle="They were finite when the tape gave them, so look at what is done to them after that."
)


def end_tape(recording: Recording, found: Differentiation, watched: Sequence[Variable]) -> None:
    """Checks the gradients that a tape has given, and leaves them to wait for their update."""
    by_hand.seen.gradients = True
    writer_thread.catch_up_if_busy()  # an earlier traced update must not take these gradients
    pending = pending_gradients.of_tapes(map(variables.identities, found.sources))
    earlier = pending.waiting
    writes = forward_state.under_tape(recording)
    assigned = [write for write in writes if id(write.handle) in recording.written]
    loss = None if found.loss is None else tf.reduce_sum(tf.stop_gradient(found.loss))
    taped = Taped(loss, forward_state.current_values(assigned), writes)
    update = found.as_update()._replace(state=taped.state)
    suspects = _suspects(update)
    bad = None
    if suspects and not earlier.first_bad:
        replay = diagnose.of_tape(recording, suspects, [*watched, *found.sources])
        bad = _bad_gradients(update, earlier.calls, replay)
    if earlier.first_bad:
        if not np.isfinite(check.weight_squares(update.weights)).all():
            by_hand.announce(earlier.first_bad)
        if earlier.taped and any(lineage.is_bad(value) for _, value in earlier.taped.state):
            taped = earlier.taped._replace(loss=loss)  # it has the values to go back to
    pending.add(bool(suspects), bad, taped)
    origins.running.batch = ()


def _suspects(update: Update) -> list[diagnose.Suspect]:
    checked = [suspect for suspect in update.checked() if suspect.tensor is not None]
    squares = check.half_squares([tensor for _, tensor in checked])
    return [suspect for suspect, size in zip(checked, squares) if not np.isfinite(size)]


def _bad_gradients(update: Update, earlier_calls: int, replay: diagnose.Diagnose) -> BadGradients:
    update = update._replace(state=())
    judgement = check.judge(update, CheckState(number=earlier_calls), "apply")
    reading = Reading.parse(check.record_of(update, judgement), len(update.weights))
    return BadGradients(describe(update, None), reading, replay)


class EagerUpdate:
    """Making one judges the update. Then `apply`, `finish` and `end` are called in turn."""

    gate = None

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._watcher = watcher.of(optimizer)
        writer_thread.catch_up_if_busy()  # a function may have computed these gradients
        identities = map(variables.identities, update.weights)
        self._taken = pending_gradients.take(identities, threading.get_ident())
        tapes = [waiting for waiting in self._taken if waiting.taped]
        latest = tapes[-1] if tapes else Waiting()
        self._waiting = next((waiting for waiting in tapes if waiting.first_bad), latest)
        taped = self._waiting.taped or Taped(None, [], [])
        spoiled = forward_state.take_spoiled()
        self._writes = [*taped.writes, *spoiled]
        unchecked = [write for write in spoiled if write.name not in dict(taped.state)]
        state = [*taped.state, *forward_state.current_values(unchecked)]
        self._update = update._replace(loss=taped.loss, state=state)
        self._description = describe(self._update, optimizer)
        measure = functools.partial(check.measure_weights, update.weights)
        self._watcher.before_update(self._description, measure)
        self._store = self._watcher.stores.in_python(self._description.replica)
        mode = self._description.options.bad_update
        self._judgement = check.judge(self._update, self._store.load(), mode)

    def apply(self, proceed: Callable[[], Any]) -> Any:
        if self._judgement.skip:
            for write in self._writes:
                variables.assign(write.handle, write.before)
            return optimizers.iterations(self._optimizer)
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
        self._watcher.receive(sink, description, reading, position, replay)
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
        if np.isfinite(check.half_squares(self._update.gradients)).all():
            return Diagnosis()
        return _CHANGED if waiting.taped else _UNSEEN
