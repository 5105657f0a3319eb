"""Watches an update that runs eagerly or in a `tf.function`, with or without XLA."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np

from .. import _live, _tf
from .._core import ledger, options
from .._tf import graphs, tf
from .._tf.optimizers import Optimizer
from .._tf.types import Tensor
from . import check, diagnosis, histograms, plan
from .evidence import Evidence, Pack
from .fit import Clock
from .monitor import Monitor, Site

_STATE = Pack("state", tf.float64, len(check.FRESH))


class _Trace(NamedTuple):
    update: check.Update
    plan: plan.Plan
    evidence: Evidence
    vectors: list[graphs.Variable]


class _Watched:
    """What the traces of one optimizer share. Under XLA that is a copy of its weights."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.monitor = Monitor()
        self.traces: list[_Trace] = []
        self.variables: dict[tuple[int, str, Pack], graphs.Variable] = {}

    def variable(self, pack: Pack, device: str) -> graphs.Variable:
        """XLA reaches only the device that it runs on, which is the `device` of the weights."""
        device = device if _tf.in_xla() else "cpu:0"
        key = _tf.replica_id(), device, pack
        if key not in self.variables:
            self.variables[key] = graphs.zeros_variable(pack.capacity, pack.dtype, device)
        return self.variables[key]

    def diagnose(self, trace: int | None, reading: check.Reading) -> diagnosis.Diagnosis:
        if trace is None:
            return diagnosis.EAGER
        update, steps, evidence, vectors = self.traces[trace]
        with _tf.eagerly():
            given = evidence.unpack([vector.numpy() for vector in vectors])
        return diagnosis.diagnose(update, reading, steps, given)


_watched: list[_Watched] = []


def watch(update: check.Update, optimizer: Optimizer, device: str) -> Tensor:
    """Returns a tensor that is ready once the update's sources are no longer needed."""
    watched, site, clock, eager = _find(optimizer), Site.of(update), Clock(), tf.executing_eagerly()
    steps = plan.NOTHING if eager else plan.make(update.targets)
    evidence = Evidence(steps.sources, fixed_size=_tf.in_xla())
    state, *vectors = (watched.variable(pack, device) for pack in (_STATE, *evidence.packs))
    trace = None if eager else len(watched.traces)
    if not eager:
        watched.traces.append(_Trace(update, steps, evidence, vectors))

    def keep() -> list[Tensor]:
        return [v.assign(new, read_value=False) for v, new in zip(vectors, evidence.pack())]

    def receive(sink: _live.Sink | None, arrays: list[np.ndarray]) -> None:
        reading, position = check.Reading.parse(arrays[0]), clock.read(arrays[1:])
        watched.monitor.receive(sink, site, reading, position, lambda r: watched.diagnose(trace, r))

    def receive_histograms(
        sink: _live.Sink | None, record: np.ndarray, found: list[histograms.Histogram]
    ) -> None:
        watched.monitor.receive_histograms(sink, site, check.Reading.parse(record), found)

    with check.on_host():
        before = state.read_value()
    checked = check.check(update, before, keep, [])
    period = options.current().watch_histograms
    with check.on_host():
        state.assign(checked.state, read_value=False)
        _live.send([checked.record, *clock.stamp()], receive)
        due = period and not site.replica and tf.equal(checked.state[0] % period, 0)
    if _tf.is_tensor(due) and (not eager or due):
        histograms.send(checked.record, update.gradients, due, receive_histograms)
    _tf.on_every_call(watched.monitor.stop_if_diverged)
    return checked.record


def stop_if_diverged(optimizer: Optimizer | None) -> None:
    for watched in _watched:
        if optimizer is not None and watched.optimizer() is optimizer:
            watched.monitor.stop_if_diverged()


def _find(optimizer: Optimizer) -> _Watched:
    for watched in _watched:
        if watched.optimizer() is optimizer:
            return watched
    # A reading may arrive after its optimizer has gone, so the next one is what frees the memory.
    gone = [watched for watched in _watched if watched.optimizer() is None]
    if gone:
        ledger.collect()
    for watched in gone:
        watched.traces.clear()
        watched.variables.clear()
        _watched.remove(watched)
    _watched.append(_Watched(optimizer))
    return _watched[-1]
