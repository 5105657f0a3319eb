"""Watches an update that runs eagerly. Python itself judges it, and leaves it out if need be."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from .. import _live
from .._core import options
from .._tf import optimizers, tf, variables
from .._tf.optimizers import Optimizer
from .._tf.types import Tensor
from . import check, diagnosis, histograms, provenance, tapes, watcher
from .check import Reading, Update
from .description import describe
from .diagnosis import Diagnosis
from .fit import Clock
from .unapplied import unapplied

_CHANGED = Diagnosis(
    obstacle="They were finite when the tape gave them, so look at what is done to them after that."
)


def _spoiled_state() -> list[tuple[str, Tensor, Tensor]]:
    """The layers' state that has gone bad since the last update, under a tape or not."""
    before, provenance.running.state = provenance.running.state.values(), {}
    floats = [each for each in before if each[2].dtype.is_floating]
    if not floats:
        return []
    now = check.half_squares([variables.read(handle) for _, handle, _ in floats])
    bad = (each for each, size in zip(floats, now) if not np.isfinite(size))
    return [each for each in bad if np.isfinite(check.half_squares([each[2]])).all()]


class EagerUpdate:
    gate = None

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        self._optimizer, self._watcher = optimizer, watcher.of(optimizer)
        self._taped = taped = tapes.take(update.weights)
        self._update = update._replace(loss=taped.loss, state=taped.state) if taped else update
        self._spoiled = _spoiled_state()
        known = dict(self._update.state)
        more = [(name, variables.read(h)) for name, h, _ in self._spoiled if name not in known]
        self._update = self._update._replace(state=[*self._update.state, *more])
        self._description = description = describe(self._update, optimizer)
        self._watcher.before_update(description, update.weights)
        memory = self._watcher.eager_memory.get(description.replica, check.Memory())
        self._judgement = check.judge(self._update, memory, options.current().bad_update)
        self._watcher.eager_memory[description.replica] = self._judgement.memory

    def apply(self, proceed: Callable[[], Any]) -> Any:
        if not self._judgement.skip:
            return proceed()
        for handle, value in self._taped.earlier_state if self._taped else ():
            variables.assign(handle, value)
        for _, handle, value in self._spoiled:
            variables.assign(handle, value)
        return optimizers.iterations(self._optimizer)

    def finish(self) -> None:
        update, description, monitor, clock = (
            self._update,
            self._description,
            self._watcher.monitor,
            Clock(),
        )
        record = check.conclude(update, self._judgement)
        reading = Reading.parse(record, len(update.weights))

        def receive(sink: _live.Sink | None, _: object) -> None:
            diagnose = unapplied.add_to(self._diagnose)
            monitor.receive(sink, description, reading, clock.read(), diagnose)

        def receive_histograms(sink: _live.Sink | None, _: object, found: Any) -> None:
            monitor.receive_histograms(sink, description, reading, found)

        _live.send([], receive)
        period = description.leads and description.options.watch_histograms
        if period and reading.number % period == 0:
            histograms.send(tf.constant(record), update.gradients, True, receive_histograms)

    def end(self) -> None:
        if (
            self._description.replica % self._description.local_replicas
            == self._description.local_replicas - 1
        ):
            self._watcher.stop_if_diverged()  # the last replica has now had its say

    def _diagnose(self) -> Diagnosis:
        taped = self._taped
        if taped is None or taped.diagnose is None:
            if np.isfinite(check.half_squares(self._update.gradients)).all():
                return Diagnosis()
            return diagnosis.ELSEWHERE if taped is None else _CHANGED
        return taped.diagnose()._replace(earlier_call=taped.bad_call * (taped.calls > 1))
