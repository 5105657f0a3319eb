"""Watches an update in a `tf.function`, with or without XLA."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import numpy as np

from .. import _live, _tf
from .._core import options
from .._tf import calls, control_flow, graphs, tf, v1, variables
from .._tf.optimizers import Optimizer
from .._tf.types import Graph
from . import by_hand, check, diagnosis, histograms, provenance, replay_plan, undo, watcher
from .check import Judgement, Reading, Update
from .description import describe
from .diagnosis import Diagnosis
from .evidence import Evidence
from .fit import Clock
from .provenance import quietly
from .unapplied import unapplied


class _OfGraph:
    def __init__(self) -> None:
        self.checks: list[_TracedCheck] = []


class _TracedCheck:
    """Judges an update, and at the alarm sets aside what is needed to run the step again."""

    def __init__(self, update: Update, owner: watcher.Watcher) -> None:
        written = replay_plan.written_state(update)
        self.written = [(handle, writer) for _, handle, writer in written]
        self.update = update._replace(state=replay_plan.checked_state(written))
        self._plan = replay_plan.make(self.update)
        self._evidence = Evidence(self._plan.sources)
        device = variables.unwrapped(update.weights[0]).device
        packs = (watcher.MEMORY, *self._evidence.packs)
        self._memory, *self._vectors = (owner.variable(pack, device) for pack in packs)
        # A graph refers to its variables only weakly, and fails once one of them is gone.
        _tf.state_of(v1.get_default_graph(), _OfGraph).checks.append(self)

    def build(self, mode: str) -> tuple[Judgement, tf.Tensor]:
        """Also gives a tensor that is ready once the step's sources are no longer needed."""
        with check.on_host():
            memory = check.Memory(*tf.unstack(self._memory.read_value()))
        judgement = check.judge(self.update, memory, mode)
        with check.on_host():
            self._memory.assign(tf.stack(judgement.memory), read_value=False)
            return judgement, self._evidence.keep_if(judgement.alarm, self._vectors)

    def diagnose(self, reading: Reading) -> Diagnosis:
        with _tf.eagerly():
            given = self._evidence.unpack([vector.numpy() for vector in self._vectors])
            return diagnosis.diagnose(self.update, reading, self._plan, given)


class TracedUpdate:
    """Making one builds the check, which the optimizer's ops follow, and `finish` the rest."""

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        update = update._replace(loss=provenance.take_differentiations(update.gradients))
        for graph in list(calls.enclosing_graphs())[1:]:
            with calls.inside(graph):
                _check_unapplied(graph)
        self._watcher, self._mode = watcher.of(optimizer), options.current().bad_update
        self._check = _TracedCheck(update, self._watcher)
        self._description = describe(self._check.update, optimizer)
        self._judgement, gate = self._check.build(self._mode)
        # An update that ran ahead of the check would have to copy each variable.
        self.gate = None if _tf.in_xla() else gate
        self._start = graphs.size(v1.get_default_graph())

    def apply(self, proceed: Callable[[], Any]) -> Any:
        return proceed()

    def finish(self) -> None:
        update, description, owner, skip = (
            self._check.update,
            self._description,
            self._watcher,
            self._judgement.skip,
        )
        if self._mode != "apply":
            with quietly("cannot skip this update"):
                graphs.once_for_all_replicas(lambda: undo.put_back_since(skip, self._start))
                undo.put_back(skip, self._check.written)
        record, clock = check.conclude(update, self._judgement), Clock()
        diagnose, count = self._check.diagnose, len(update.weights)

        def receive(sink: _live.Sink | None, arrays: list[np.ndarray]) -> None:
            reading, position = Reading.parse(arrays[0], count), clock.read()
            explained = unapplied.add_to(lambda: diagnose(reading))
            owner.monitor.receive(sink, description, reading, position, explained)

        def receive_histograms(sink: _live.Sink | None, record: np.ndarray, found: Any) -> None:
            owner.monitor.receive_histograms(sink, description, Reading.parse(record, count), found)

        period = description.leads and description.options.watch_histograms
        with check.on_host():
            _live.send([record], receive)
            due = period and tf.equal(self._judgement.memory.number % period, 0)
        if period:
            histograms.send(record, update.gradients, due, receive_histograms)
        if description.leads:
            _tf.on_every_call(functools.partial(owner.before_update, description, update.weights))

    def end(self) -> None:
        """A verdict is raised before the next call."""


def end_trace(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    graph = v1.get_default_graph()
    if provenance.has_gradients(graph) and is_wanted():
        # By now TensorFlow may have left the XLA context in which it ran the function's Python.
        xla = _tf.compiled() if provenance.is_compiled(graph) else contextlib.nullcontext()
        with building("left gradients unchecked that it gives to no optimizer"), xla:
            _check_unapplied(graph)


def keep_whole(stock: Callable[[Graph], None], graph: Graph) -> None:
    """Leaves a dropped function's graph to the garbage collector: a late alarm may replay it."""


def is_wanted() -> bool:
    return options.current().watch and not _tf.building_for_export()


@contextlib.contextmanager
def building(outcome: str) -> Iterator[None]:
    """For making our own ops, which must leave no mark on the program's."""
    with quietly(outcome), _tf.unobserved(), graphs.uncounted(), tf.name_scope("watch"):
        yield


def _check_unapplied(graph: Graph) -> None:
    """Checks the gradients that a function returns or accumulates, in case an update gets them."""
    is_outermost = not getattr(getattr(graph, "outer_graph", None), "building_function", False)
    if not is_outermost or _tf.in_session_graph() or control_flow.in_dataset():
        return
    written = {id(graphs.outermost(h)) for h in variables.handles_in(graph) if variables.writers(h)}
    for loss, gradients, weights in provenance.take_unapplied(graph):
        is_written = any(key in written for each in weights for key in variables.identities(each))
        if not (is_written and provenance.has_update(graph)):  # as when SAM perturbs the weights
            _check_gradients(Update(weights, gradients, [None] * len(weights), loss), is_written)


def _check_gradients(update: Update, is_applied_by_hand: bool) -> None:
    traced, by_hand.seen.gradients = _TracedCheck(update, unapplied.watcher), True
    judgement, _ = traced.build("apply")
    description = by_hand.describe_gradients(traced.update)
    if is_applied_by_hand:
        by_hand.say_it_cannot_skip()
    elif description.options.bad_update != "apply":
        undo.put_back(judgement.spoils_state, traced.written)
    record = check.conclude(traced.update, judgement)

    def receive(_: _live.Sink | None, arrays: list[np.ndarray]) -> None:
        reading = Reading.parse(arrays[0], len(description.names))
        with quietly("could not name the op"):
            unapplied.receive(description, reading, lambda: traced.diagnose(reading))

    with check.on_host():
        _live.send([record], receive)
    _tf.on_every_call(unapplied.before_call)
