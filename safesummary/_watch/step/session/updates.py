"""The check of an update in a Session's graph, which must stay free of Python and new variables.

Each run is fed the check's state, and fetches the record and the evidence (`step.py`).
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np

from .... import _tf
from ...._core import options
from ...._core.guard import Fault
from ...._tf import op_order, tf, v1
from ...._tf.training import graphs, variables
from ...._tf.training.optimizers import Optimizer
from ...._tf.types import Graph, Op, Tensor
from ...guarding import cannot_watch, undoing, unwatched, warn_on_error
from ...replay import plan
from ...types import CheckState
from .. import check, graph_writes, histograms, norms, placement, state
from ..differentiations import Differentiations
from ..evidence import Evidence
from ..update import State, Update, describe
from . import holding_back

_UNFED = CheckState(number=-1.0, alarmed=1.0)
"""The state in a run that we do not see, in which nothing is set aside and nothing is skipped."""


class Fetches(NamedTuple):
    """What a run fetches for one update."""

    state: CheckState
    record: Tensor
    evidence: list[Tensor]


class WatchedGraph:
    """The optimizers and the updates of one graph, in the order in which they were built."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self.updates: list[SessionUpdate] = []
        self.was_skipped = False
        """Whether the latest step of a Session on this graph was."""

    @staticmethod
    def of(graph: Graph) -> WatchedGraph:
        return _tf.state_of(graph, WatchedGraph)

    def rank_of(self, optimizer: Optimizer) -> int:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        return self.optimizers.index(optimizer) + 1


class SessionUpdate:
    """Making one builds the check, which the optimizer's ops follow, and `finish` the rest.

    Attributes:
        mode: the option `bad_update`, as far as it can be followed here.
        rank: the place of its optimizer among those of the graph.
        checked_writers: the ops that write state, and whose input the check sees to be finite.
        weight_squares: a tensor with which to measure the weights before the first update.
        state: the placeholder for the check's state.
        skip: whether the update is left out. Feeding it cuts all of our ops out of the run.
        gate: the op that the optimizer's ops wait for.
        model_cuts: feeds that leave only the check of the gradients, for a run that feeds those.
    """

    fetches: Fetches
    histograms: list[Tensor]

    def __init__(self, update: Update, optimizer: Optimizer) -> None:
        graph = v1.get_default_graph()
        loss = Differentiations.of(graph).take_loss(update.gradients)
        if _tf.in_function() or graphs.in_v1_control_flow():
            raise cannot_watch("a Session cannot fetch from a function, cond or loop")
        self.mode = _mode()
        needed = op_order.upstream((gradient.op for gradient in update.gradients), control=True)
        needed |= op_order.upstream([tf.no_op()], control=True)  # the dependencies in force
        assigned = _assignments(graph, update, needed)
        self.checked_writers = {op for _, op in assigned if graph_writes.adds(op)}
        self.update = update._replace(
            loss=loss if loss is not None and _comes_free(loss, needed) else None,
            state=[_as_state(name, op) for name, op in assigned],
        )
        self.description = describe(self.update, optimizer)
        self.plan = self.update.plan_replay()
        self.evidence = Evidence(self.plan.sources)
        with tf.control_dependencies(None):
            self.weight_squares = norms.weight_squares(update.weights)
        self._build_check()
        self.rank = WatchedGraph.of(graph).rank_of(optimizer)

    def _build_check(self) -> None:
        with placement.on_host():
            self.state = v1.placeholder_with_default(np.array(_UNFED), [len(_UNFED)])
            before = CheckState(*tf.unstack(self.state))
        self.model_cuts: dict[Tensor, object] = {}
        loss = self.update.loss
        if loss is not None:
            loss = tf.identity(tf.reduce_sum(loss))
            self.model_cuts[loss] = 0
        self._judgement = check.judge(self.update._replace(loss=loss), before, self.mode)
        with placement.on_host():
            empty = [tf.zeros([0], pack.dtype) for pack in self.evidence.packs]
            alarm = self._judgement.alarm | self._judgement.keeps_batch
            self._kept = (
                list(graphs.cond(alarm, self.evidence.pack, lambda: empty)) if empty else []
            )
            with tf.control_dependencies(self._kept):
                is_kept = tf.logical_or(alarm, True)
            self.model_cuts[is_kept] = True
            with tf.control_dependencies([self._judgement.figures]):
                self.skip = self._judgement.skip & (before.number >= 0) & is_kept
            # Grappler would turn a stateless op into a wait for the fed tensor's own op.
            self.gate = tf.raw_ops.Assert(condition=self.skip | True, data=[self.skip])

    def apply(self, proceed: Callable[[], Any]) -> Any:
        start = graphs.size(self.skip.graph)
        self._result = proceed()
        if self.mode == "apply":
            return self._result
        with undoing("cannot skip this update"):
            last = getattr(self._result, "op", self._result)
            if not (isinstance(last, tf.Operation) and holding_back.can_end_an_update(last)):
                last = tf.group(self._result)
                self._result = last
            holding_back.hold_back(self.skip, start, last)
        return self._result

    def finish(self) -> None:
        with tf.control_dependencies([tf.group(self._result)]):
            record = check.record_of(self.update, self._judgement)
        self.fetches = Fetches(self._judgement.state, record, self._kept)
        is_wanted = histograms.period(self.description)
        self.histograms = histograms.fetchable(self.update.gradients) if is_wanted else []
        WatchedGraph.of(record.graph).updates.append(self)

    def end(self) -> None:
        """A verdict is raised from `run`."""


def needs_feed_or_has_effect(op: Op) -> bool:
    harmless = {*variables.READS, *plan.REFERENCE_VARIABLES, "VarHandleOp"}
    has_effect = graphs.is_stateful(op) and op.type not in harmless
    return has_effect or op.type in ("Placeholder", "PlaceholderV2")


def _assignments(graph: Graph, update: Update, needed: set[Op]) -> list[tuple[str, Op]]:
    """The `needed` ops whose input the check can see, each with the name of what it writes."""
    hidden = plan.in_v1_control_flow(graph) | Differentiations.of(graph).users()
    writes = graph_writes.in_session(graph, needed)
    writes = graph_writes.needed_for((gradient.op for gradient in update.gradients), writes)
    return [
        (variables.name_of(variable), op)
        for variable, _, writers in writes
        if not variable.trainable and state.can_spoil_a_step(variable)
        for op in writers
        if op not in hidden and "Assign" in op.type
    ]


def _as_state(name: str, assignment: Op) -> State:
    """An Inf that is assigned may be what the variable holds already, so only NaN counts there."""
    value = assignment.inputs[1]
    if graph_writes.adds(assignment):
        return State(name, value)
    return State(name, value, before=tf.where(tf.math.is_nan(value), tf.zeros_like(value), value))


def _comes_free(tensor: Tensor, needed: set[Op]) -> bool:
    """Whether a run that computes the `needed` ops has all that `tensor` needs."""
    further = op_order.upstream([tensor.op], control=True) - needed
    return not any(map(needs_feed_or_has_effect, further))


def _mode() -> str:
    mode = options.current().bad_update
    if mode != "apply" and tf.distribute.has_strategy():
        with warn_on_error(unwatched()):
            raise Fault("watch", "a Session has a strategy", "cannot skip its updates", None)
        return "apply"
    return mode
