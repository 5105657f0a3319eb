"""A traced step: a `tf.function` or a loop's body, with or without XLA.

All here runs once, while the step is traced, and builds ops. The exceptions run on the writer
thread: `_receive` when an update's record has arrived, and `diagnose` if it needs a finding.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import numpy as np

from ... import _tf
from ..._core import options
from ..._live import pausing, sending
from ..._live.sink import Sink
from ..._tf import calls, control_flow, devices, tf
from ..._tf.training import graphs, variables
from ..._tf.training.optimizers import Optimizer
from ..._tf.types import Graph, Tensor
from .. import watcher
from ..guarding import building, warn_on_error
from ..replay import diagnose, origins
from ..stores import Stores
from ..types import CheckState, Diagnosis, Reading
from . import by_hand, check, forward_state, histograms, pending_gradients, undo
from .differentiations import Differentiations
from .evidence import Evidence
from .pending_gradients import BadGradients
from .progress import Clock
from .update import Update, describe

Receive = Callable[["Sink | None", Reading], None]


class TracedStep:
    """The checks in one graph. The graph keeps them alive, and with them their variables."""

    def __init__(self) -> None:
        self.checks: list[_Check] = []

    @staticmethod
    def of(graph: Graph) -> TracedStep:
        return _tf.state_of(graph, TracedStep)


def end_step(graph: Graph) -> None:
    """Runs when the Python of a function, a branch or a loop's body has ended."""
    differentiations = Differentiations.of(graph)
    if differentiations:
        # By now TensorFlow may have left the XLA context in which it ran that Python.
        xla = _tf.compiled() if differentiations.is_compiled else contextlib.nullcontext()
        with building("left gradients unchecked that it gives to no optimizer"), xla:
            _check_unapplied(graph)


class _Check:
    """The ops that judge an update, and that set its evidence aside at the alarm.

    Attributes:
        update: with the `state` that the step has written so far, in `writes`.
        gate: a tensor that is ready once the step's sources are no longer needed.
    """

    def __init__(self, update: Update, stores: Stores, mode: str) -> None:
        self.writes = forward_state.in_function(update)
        self.update = update._replace(state=forward_state.current_values(self.writes))
        self._plan = self.update.plan_replay()
        self._evidence = Evidence(self._plan.sources)
        weights_device = variables.unwrapped(update.weights[0]).device
        self._device = update.gradients[0].device or weights_device
        self._variable = stores.in_variable(weights_device).variable
        self._vectors = [stores.vector(pack, weights_device) for pack in self._evidence.packs]
        TracedStep.of(update.graph).checks.append(self)
        with check.on_host():
            before = CheckState(*tf.unstack(self._variable.read_value()))
        self.judgement = check.judge(self.update, before, mode)
        with check.on_host():
            self.gate = self._evidence.keep_if(self.judgement.alarm, self._vectors)

    def put_back_state(self, condition: Tensor) -> None:
        undo.put_back(condition, [(write.handle, write.writer) for write in self.writes])

    def send_record(self, receive: Receive) -> Tensor:
        """Builds what follows the update. The state is stored only if the step gets this far."""
        record = check.record_of(self.update, self.judgement)
        count = len(self.update.weights)

        def parse(sink: Sink | None, arrays: list[np.ndarray]) -> None:
            receive(sink, Reading.parse(arrays[0], count))

        with check.on_host():
            after = tf.stack(self.judgement.state)
            with tf.control_dependencies([record]):
                self._variable.assign(after, read_value=False)
            sending.send("watch", [record], parse)
        return record

    def diagnose(self, reading: Reading) -> Diagnosis:
        # If the program could not be held, the replay must leave the device's memory to it.
        device = self._device if pausing.is_paused() else devices.HOST
        with _tf.eagerly():
            given = self._evidence.unpack([vector.numpy() for vector in self._vectors])
            return diagnose.of_graph(self._plan, self.update.suspects(reading), given, device)


class TracedUpdate:
    """Making one builds the check, which the optimizer's ops follow, and `finish` the rest."""

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        update = update._replace(loss=Differentiations.of(update.graph).take_loss(update.gradients))
        for graph in list(calls.enclosing_graphs())[1:]:  # a branch may apply what they accumulate
            with calls.inside(graph):
                _check_unapplied(graph)
        self._watcher = watcher.of(optimizer)
        self._check = _Check(update, self._watcher.stores, options.current().bad_update)
        self._description = describe(self._check.update, optimizer)
        self._clock = Clock()
        self._first_op = graphs.size(update.graph)
        # An update that ran ahead of the check would have to copy each variable.
        self.gate = None if _tf.in_xla() else self._check.gate

    def apply(self, proceed: Callable[[], Any]) -> Any:
        return proceed()

    def finish(self) -> None:
        description = self._description
        update = self._check.update
        judgement = self._check.judgement
        if description.options.bad_update != "apply":
            with warn_on_error("cannot skip this update"):
                put_back = functools.partial(undo.put_back_since, judgement.skip, self._first_op)
                graphs.once_for_all_replicas(put_back)
                self._check.put_back_state(judgement.skip)
        record = self._check.send_record(self._receive)
        period = histograms.period(description)
        if period:
            with check.on_host():
                due = tf.equal(judgement.state.number % period, 0)
            histograms.send(self._watcher, description, record, update.gradients, due)
        if description.leads:
            measure = functools.partial(check.measure_weights, update.weights)
            _tf.on_every_call(functools.partial(self._watcher.before_update, description, measure))

    def end(self) -> None:
        """A verdict is raised before the next call."""

    def _receive(self, sink: Sink | None, reading: Reading) -> None:
        taken = pending_gradients.take(self._description.identities)
        replay = pending_gradients.traced_back(lambda: self._check.diagnose(reading), taken)
        self._watcher.receive(sink, self._description, reading, self._clock.read(), replay)


class _UnappliedGradients:
    """The check of gradients that a function returns or accumulates, for an update to come."""

    def __init__(self, update: Update, is_applied_by_hand: bool) -> None:
        by_hand.seen.gradients = True
        self._pending = pending_gradients.of_functions(map(variables.identities, update.weights))
        self._check = _Check(update, self._pending.stores, "apply")
        self._description = describe(self._check.update, None)
        if is_applied_by_hand:
            by_hand.say_it_cannot_skip()
        elif self._description.options.bad_update != "apply":
            self._check.put_back_state(self._check.judgement.spoils_state)
        self._check.send_record(self._receive)
        _tf.on_every_call(self._pending.before_call)

    def _receive(self, _: Sink | None, reading: Reading) -> None:
        replay = functools.partial(self._check.diagnose, reading)
        bad = BadGradients(self._description, reading, replay) if reading.alarm else None
        self._pending.add(reading.bad, bad)
        first_bad = self._pending.waiting.first_bad
        if first_bad and reading.has_spoiled_weights:
            with warn_on_error("could not name the op"):
                by_hand.announce(first_bad)


def _check_unapplied(graph: Graph) -> None:
    is_outermost = not getattr(getattr(graph, "outer_graph", None), "building_function", False)
    if not is_outermost or _tf.in_session_graph() or control_flow.in_dataset():
        return
    handles = filter(variables.writers, variables.handles_in(graph))
    written = {id(graphs.outermost(handle)) for handle in handles}
    for found in Differentiations.of(graph).take_unapplied():
        identities = (key for weight in found.sources for key in variables.identities(weight))
        is_written = not written.isdisjoint(identities)
        if not (is_written and origins.has_update(graph)):  # as when SAM perturbs the weights
            _UnappliedGradients(found.as_update(), is_applied_by_hand=is_written)
