"""What watch builds into a traced function, with or without XLA, as the hooks tell of its parts.

All here runs once, while the step is traced, and builds ops. The exceptions are each `_receive`,
which runs on the writer thread when a record has arrived, and `_before_call`.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from .... import _tf
from ...._core import ledger, options
from ...._live.sink import Sink
from ...._tf import calls, control_flow, tf
from ...._tf.training import graphs, variables
from ...._tf.training.optimizers import Optimizer
from ...._tf.types import Graph
from ... import watcher
from ...guarding import building, is_wanted, undoing, warn_on_error
from ...types import GRADIENTS, Reading
from .. import by_hand, graph_writes, histograms, norms, pending_gradients, placement, progress
from ..differentiations import Differentiations
from ..pending_gradients import BadGradients
from ..update import Update, describe
from . import undo
from .checks import TracedCheck
from .step import Applied, TracedStep

_UNCHECKED = "left gradients unchecked that it gives to no optimizer"


def before_tape(graph: Graph) -> None:
    with undoing():
        TracedStep.of(graph).before_tape(graph)


def end_step(graph: Graph) -> None:
    """Runs when the Python of a function, a branch or a loop's body has ended."""
    step = TracedStep.of(graph)
    differentiations = Differentiations.of(graph)
    # By now TensorFlow may have left the XLA context in which it ran that Python.
    is_compiled = step.is_compiled or differentiations.is_compiled
    with _tf.compiled() if is_compiled else contextlib.nullcontext():
        is_nested = getattr(getattr(graph, "outer_graph", None), "building_function", False)
        if differentiations and not is_nested:
            with building(_UNCHECKED):
                _check_unapplied(graph)
        if not TracedStep.is_in(graph):
            return
        with undoing():
            if is_compiled:
                calls.when_traced(graph, functools.partial(_mark_as_written, graph))
            if options.current().bad_update != "apply":
                step.end(graph)
            if getattr(graph, "is_control_flow_graph", False):
                TracedStep.of(graph.outer_graph).add_nested(step)
            else:
                calls.before_each_call(graph, functools.partial(_before_call, step))


def _mark_as_written(graph: Graph) -> None:
    with undoing():
        variables.mark_as_written(graph)


def _before_call(step: TracedStep) -> None:
    if tf.executing_eagerly():
        if step.tallies:
            progress.note_step(step.tallies)
            for inspection in step.inspections:
                inspection.before_step()
    elif is_wanted() and calls.function_graph() is not None:
        enclosing = list(calls.enclosing_graphs())
        with building(_UNCHECKED):
            if step.has_updated() or step.tallies:
                _check_before_update(enclosing)
            TracedStep.of(enclosing[0]).add_nested(step)


def _check_before_update(enclosing: list[Graph]) -> None:
    """A branch or a function that comes next may apply what these graphs have computed."""
    for graph in enclosing:
        with calls.inside(graph):
            _check_unapplied(graph)


class TracedUpdate:
    """Making one builds the check, which the optimizer's ops follow, and `finish` the rest."""

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        differentiations = Differentiations.of(update.graph)
        update = update._replace(loss=differentiations.take_loss(update.gradients))
        _check_before_update(list(calls.enclosing_graphs())[1:])
        self._watcher = watcher.of(optimizer)
        self._step = TracedStep.of(update.graph)
        if not differentiations.has_more_for_others(update.weights):
            update = self._step.with_state(update)  # as a GAN's last update does for both
        repeats = self._step.has_updated(self._watcher)
        description = describe(update, optimizer)
        moves = graph_writes.has_any(self._step.writes(update.graph), description.identities)
        self._description = description._replace(repeats=repeats, moves_weights=moves)
        self._clock = progress.Clock()
        self._step.unfinished += 1
        mode = self._description.options.bad_update
        self._check = TracedCheck(update, self._watcher.stores, _home(update), mode)
        self._first_op = graphs.size(update.graph)
        # An update that ran ahead of the check would have to copy each variable.
        self.gate = None if _tf.in_xla() else self._check.gate

    def apply(self, proceed: Callable[[], Any]) -> Any:
        return proceed()

    def finish(self) -> None:
        description = self._description
        update = self._check.update
        judgement = self._check.judgement
        positions = range(self._first_op, graphs.size(update.graph))
        if description.options.bad_update != "apply":
            with undoing("cannot skip this update"):
                cancel = functools.partial(undo.cancel_since, judgement.skip, self._first_op)
                graphs.once_for_all_replicas(cancel)
        self._step.unfinished -= 1
        self._step.add_update(Applied(self._watcher, description, self._check, positions))
        record = self._check.send_record(self._receive)
        period = histograms.period(description)
        if period:
            with placement.on_host():
                due = tf.equal(judgement.state.number % period, 0)
            histograms.send(self._watcher, description, record, update.gradients, due)
        if description.leads:
            measure = functools.partial(norms.measure_weights, update.weights)
            _tf.on_every_call(ledger.call_on_finding)
            _tf.on_every_call(functools.partial(self._watcher.before_update, description, measure))

    def end(self) -> None:
        """A verdict is raised before the next call."""

    def _receive(self, sink: Sink | None, reading: Reading) -> None:
        taken = pending_gradients.take(self._description.identities)
        pending_gradients.report_left_out(taken, self._watcher, sink, reading)
        replay = pending_gradients.traced_back(lambda: self._check.diagnose(reading), taken)
        look = self._step.inspections[0].look
        self._watcher.receive(sink, self._description, reading, self._clock.read(), replay, look)


class _UnappliedGradients:
    """The check of gradients that a function returns or accumulates, for an update to come."""

    def __init__(self, update: Update, is_applied_by_hand: bool) -> None:
        by_hand.seen.gradients = True
        self._is_applied_by_hand = is_applied_by_hand
        self._pending = pending_gradients.of_functions(update.weights)
        self._step = TracedStep.of(update.graph)
        is_beside_update = self._step.has_updated()  # as when gradients are only logged
        sums = [] if is_beside_update else self._step.accumulators(update.graph)
        if not is_beside_update:
            update = self._step.with_state(update)._replace(is_unapplied=True)
        if not Differentiations.of(update.graph).is_scaled:  # or the optimizer must see an overflow
            summed = graph_writes.as_state(sums, is_compared=False)
            update = update._replace(state=[*update.state, *summed])
        self._description = describe(update, None)._replace(stage=GRADIENTS)
        self._clock = progress.Clock()
        can_skip = self._description.options.bad_update != "apply"
        mode = "skip" if can_skip and not (is_applied_by_hand or is_beside_update) else "apply"
        self._check = TracedCheck(update, self._pending.stores, _home(update), mode, alone=True)
        self._step.add_unapplied(self._check)
        if self._description.options.bad_update == "skip" and mode == "skip" and not sums:
            self._step.returns_to.append(self._pending)
        if is_applied_by_hand:
            by_hand.say_it_cannot_skip()
        self._check.send_record(self._receive)
        _tf.on_every_call(self._pending.before_call)

    def _receive(self, _: Sink | None, reading: Reading) -> None:
        replay = functools.partial(self._check.diagnose, reading)
        look = self._step.inspections[0].look
        bad = BadGradients(self._description, reading, replay, self._clock.read(), look)
        self._pending.add(reading.bad, bad if reading.alarm else None)
        if reading.skipped and self._step.has_state:
            self._pending.leave_out(bad)
        first_bad = self._pending.waiting.first_bad
        if first_bad:
            before = 0.0 if self._is_applied_by_hand else first_bad.reading.weights
            with warn_on_error("could not name the op"):
                by_hand.announce_if_applied(first_bad, before, reading.weights)


def _home(update: Update) -> str:
    return variables.unwrapped(update.weights[0]).device


def _check_unapplied(graph: Graph) -> None:
    if _tf.in_session_graph() or control_flow.in_dataset():
        return
    unapplied = Differentiations.of(graph).take_unapplied()
    handles = variables.handles_in(graph) if unapplied else []
    own = (handle for handle in handles if variables.writers(handle, TracedStep.is_in))
    written = {id(graphs.outermost(handle)) for handle in own}
    for found in unapplied:
        identities = (key for weight in found.sources for key in variables.identities(weight))
        is_written = not written.isdisjoint(identities)
        if not (is_written and TracedStep.of(graph).has_updated()):  # as when SAM moves the weights
            _UnappliedGradients(found.as_update(), is_applied_by_hand=is_written)
